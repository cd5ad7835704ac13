"""Samples to WebDataset shards with an index beside them."""

import hashlib
import io
import itertools
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from upath import UPath

from pnpscale.data.dataset import INDEX, SPLITS, Dataset, Label, Preprocessing, Shard, Split
from pnpscale.storage import write_whole

SHARD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Sample:
    key: str
    image: np.ndarray  # uint8, height × width × channels
    label: int
    group: int
    mask: np.ndarray | None = None  # uint8 `Label` values, height × width


def write_dataset(
    root: UPath,
    task: str,
    positive: list[str],
    splits: Mapping[str, Iterable[Sample]],
    shard_bytes: int = SHARD_BYTES,
) -> Dataset:
    """Write shards and indexes. The folder is complete once the caller commits the result."""
    root.mkdir(parents=True, exist_ok=True)
    statistics, digest, written, has_masks = _PixelStatistics(), hashlib.sha256(), {}, False
    for name in SPLITS:
        samples = iter(splits.get(name, ()))
        shards, index = _write_split(
            root, name, map(statistics.add, samples) if name == "train" else samples, shard_bytes
        )
        write_whole(root / f"{name}.index.npy", _npy(index))
        digest.update(name.encode() + index.tobytes())
        has_masks |= bool(index["mask"]["size"].any())
        written[name] = Split(shards, np.bincount(index["label"], minlength=len(Label)).tolist())
    return Dataset(root, task, has_masks, positive, statistics.result(), written, digest.hexdigest()[:16])


def _write_split(
    root: UPath, split: str, samples: Iterator[Sample], shard_bytes: int
) -> tuple[list[Shard], np.ndarray]:
    shards: list[Shard] = []
    rows = []
    for first in samples:
        path = root / f"{split}-{len(shards):06d}.tar"
        with path.open("wb") as file:
            with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
                for sample in itertools.chain([first], samples):
                    image = _add(tar, f"{sample.key}.image.npy", _npy(sample.image))
                    mask = (
                        (0, 0, 0)
                        if sample.mask is None
                        else _add(tar, f"{sample.key}.mask.npy", _npy(sample.mask))
                    )
                    _add(tar, f"{sample.key}.cls", b"%d" % sample.label)
                    rows.append((len(shards), image, mask, sample.label, sample.group))
                    if tar.offset >= shard_bytes:
                        break
            shards.append(Shard(path.name, file.tell()))
    return shards, np.array(rows, INDEX)


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> tuple[int, int, int]:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    offset = tar.offset + tarfile.BLOCKSIZE
    tar.addfile(member, io.BytesIO(content))
    return offset, len(content), zlib.crc32(content)


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


class _PixelStatistics:
    def __init__(self) -> None:
        self.count, self.size, self.moments = 0, 0, np.zeros((2, 1))

    def add(self, sample: Sample) -> Sample:
        self.size, _, channels = sample.image.shape
        pixels = sample.image.reshape(-1, channels) / 255
        self.moments = self.moments + np.stack([pixels.mean(0), np.square(pixels).mean(0)])
        self.count += 1
        return sample

    def result(self) -> Preprocessing:
        mean, square = self.moments / self.count
        std = np.sqrt(np.maximum(square - mean**2, 1e-6))
        return Preprocessing(self.size, len(mean), mean.tolist(), std.tolist())
