"""Samples to WebDataset shards with an index beside them."""

import dataclasses
import io
import itertools
import json
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from upath import UPath

from pnpscale.data.dataset import (
    INDEX,
    MASK_INDEX,
    ROW_INDEX,
    SPLITS,
    Dataset,
    Label,
    Preprocessing,
    Shard,
    Split,
    fingerprint_of,
)
from pnpscale.data.encoding import Cells, RowEncoding
from pnpscale.storage import make_folder, write_whole

SHARD_BYTES = 256 * 2**20
_POWERS = (np.arange(256) / 255) ** np.array([[1], [2]])


@dataclass(frozen=True)
class Sample:
    key: str
    image: np.ndarray | None  # uint8, height × width × channels
    label: int
    group: int
    mask: np.ndarray | None = None  # uint8 `Label` values, height × width
    row: Cells | None = None
    truth: bytes | None = None  # the mask at its file's size, as `compressed` gives it


def write_dataset(
    root: UPath,
    task: str,
    positive: list[str],
    splits: Mapping[str, Iterable[Sample]],
    shard_bytes: int = SHARD_BYTES,
    encoding: RowEncoding | None = None,
    with_truth: bool = False,
) -> Dataset:
    """Write shards and indexes. The folder is complete once the caller commits the result."""
    make_folder(root)
    statistics, written = PixelStatistics(), {}
    layout = ROW_INDEX if encoding else MASK_INDEX if with_truth else INDEX
    for name in SPLITS:
        samples = iter(splits.get(name, ()))
        counted = map(statistics.add, samples) if name == "train" else samples
        written[name] = _write_split(root, name, counted, shard_bytes, layout)
    return write_indexes(
        root, task, positive, dataclasses.replace(statistics.result(), rows=encoding), written
    )


def write_indexes(
    root: UPath,
    task: str,
    positive: list[str],
    preprocessing: Preprocessing,
    written: Mapping[str, tuple[list[Shard], np.ndarray]],
) -> Dataset:
    splits = {}
    for name, (shards, index) in written.items():
        write_whole(root / f"{name}.index.npy", npy_bytes(index))
        splits[name] = Split(shards, np.bincount(index["label"], minlength=len(Label)).tolist())
    indexes = [written[name][1] for name in SPLITS]
    has_masks = any(index["mask"]["size"].any() for index in indexes)
    return Dataset(root, task, has_masks, positive, preprocessing, splits, fingerprint_of(indexes))


def _write_split(
    root: UPath, split: str, samples: Iterator[Sample], shard_bytes: int, layout: np.dtype
) -> tuple[list[Shard], np.ndarray]:
    shards: list[Shard] = []
    rows = []
    for first in samples:
        path = root / f"{split}-{len(shards):06d}.tar"
        with path.open("wb") as file:
            for sample in itertools.chain([first], samples):
                record, image, mask, *more = _record(sample)
                place = (file.tell(), len(record), zlib.crc32(record))
                rows.append((len(shards), place, image, mask, sample.label, sample.group, *more))
                file.write(record)
                if file.tell() >= shard_bytes:
                    break
            file.write(bytes(2 * tarfile.BLOCKSIZE))  # marks the end of a tar
            shards.append(Shard(path.name, file.tell()))
    return shards, np.array(rows, layout)


def _record(sample: Sample) -> tuple[Any, ...]:
    """A sample's tar members, and where its image, its mask and any row or truth lie among them."""
    record = bytearray()

    def add(extension: str, content: bytes) -> tuple[int, int]:
        member = tarfile.TarInfo(f"{sample.key}.{extension}")
        member.size = len(content)
        record.extend(member.tobuf(tarfile.USTAR_FORMAT))
        offset = len(record)
        record.extend(content + bytes(-len(content) % tarfile.BLOCKSIZE))
        return offset, len(content)

    image = (0, 0) if sample.image is None else add("image.npy", npy_bytes(sample.image))
    mask = (0, 0) if sample.mask is None else add("mask.npy", npy_bytes(sample.mask))
    more = [] if sample.row is None else [add("json", json.dumps(sample.row).encode())]
    more += [] if sample.truth is None else [add("truth.npz", sample.truth)]
    add("cls", b"%d" % sample.label)
    return record, image, mask, *more


def npy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


class PixelStatistics:
    def __init__(self) -> None:
        self.count, self.size, self.moments = 0, 0, np.zeros((2, 1))

    def add(self, sample: Sample) -> Sample:
        if sample.image is None:
            return sample
        self.size, _, channels = sample.image.shape
        counts = np.stack(
            [np.bincount(sample.image[..., at].ravel(), minlength=256) for at in range(channels)]
        )
        self.moments = self.moments + _POWERS @ counts.T / self.size**2
        self.count += 1
        return sample

    def result(self) -> Preprocessing:
        if not self.count:
            return Preprocessing(0, 0, [], [])
        mean, square = self.moments / self.count
        std = np.sqrt(np.maximum(square - mean**2, 1e-6))
        return Preprocessing(self.size, len(mean), mean.tolist(), std.tolist())
