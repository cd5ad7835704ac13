"""Samples to WebDataset shards with an index beside them."""

import dataclasses
import io
import itertools
import json
import math
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from upath import UPath
from zlib_ng import zlib_ng

from pnpscale.data.dataset import (
    INDEX,
    MASK_INDEX,
    ROW_INDEX,
    SPLITS,
    VOLUME_INDEX,
    Dataset,
    Preprocessing,
    Shard,
    Split,
    fingerprint_of,
    with_questions,
)
from pnpscale.data.row_encoding import RowEncoding
from pnpscale.decode.cells import Cells
from pnpscale.decode.labels import Label
from pnpscale.system.storage import make_folder, write_whole

SHARD_BYTES = 256 * 2**20
_POWERS = (np.arange(256) / 255) ** np.array([[1], [2]])


@dataclass(frozen=True)
class Sample:
    key: str
    image: np.ndarray | None  # uint8 pixels or float16 voxels, with channels last
    label: int
    group: int
    mask: np.ndarray | None = None  # uint8 `Label` values, height × width
    row: Cells | None = None
    truth: bytes | None = None  # the mask at its file's size, as `compressed` gives it
    labels: Sequence[int] = ()  # for each of several questions, which are also the masks' first axis
    places: tuple[Any, ...] = ()  # a volume's shape and points, as the index has them


def write_dataset(
    root: UPath,
    task: str,
    positive: list[str],
    splits: Mapping[str, Iterable[Sample]],
    shard_bytes: int = SHARD_BYTES,
    encoding: RowEncoding | None = None,
    with_truth: bool = False,
    questions: Sequence[str] = (),
    volumes: Preprocessing | None = None,
) -> Dataset:
    """Write shards and indexes. The folder is complete once the caller commits the result."""
    make_folder(root)
    statistics, written = PixelStatistics(), {}
    of_masks = VOLUME_INDEX if volumes else MASK_INDEX
    layout = with_questions(ROW_INDEX if encoding else of_masks if with_truth else INDEX, len(questions))
    for name in SPLITS:
        samples = iter(splits.get(name, ()))
        counted = map(statistics.add, samples) if name == "train" and not volumes else samples
        written[name] = _write_split(root, name, counted, shard_bytes, layout)
    preprocessing = volumes or dataclasses.replace(statistics.result(), rows=encoding)
    return dataclasses.replace(
        write_indexes(root, task, positive, preprocessing, written), questions=list(questions)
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
    from webdataset import TarWriter  # imports torch

    shards: list[Shard] = []
    rows = []
    for first in samples:
        with tempfile.TemporaryFile() as file:
            own: list[tuple[Any, ...]] = []
            end = 0
            with TarWriter(file, "", "", encoder=False, mtime=0) as tar:
                for sample in itertools.chain([first], samples):
                    members = _members(sample)
                    tar.write({"__key__": sample.key, **members})
                    size, spans = _spans(members)
                    each = [sample.labels] if sample.labels else []
                    own.append(
                        (end, size, *spans[:2], sample.label, sample.group, *spans[2:], *sample.places, *each)
                    )
                    if (end := end + size) >= shard_bytes:
                        break
            file.seek(0)
            with (root / f"{split}-{len(shards):06d}.tar").open("wb") as shard:
                for start, size, *rest in own:
                    shard.write(record := file.read(size))
                    rows.append((len(shards), (start, size, zlib_ng.crc32(record)), *rest))
                shard.write(file.read())
            shards.append(Shard(f"{split}-{len(shards):06d}.tar", file.tell()))
    return shards, np.array(rows, layout)


def _members(sample: Sample) -> dict[str, bytes]:
    members = {
        "cls": b"%d" % sample.label,
        "labels.npy": npy_bytes(np.array(sample.labels, np.uint8)) if sample.labels else None,
        "image.npy": None if sample.image is None else npy_bytes(sample.image),
        "mask.npy": None if sample.mask is None else npy_bytes(sample.mask),
        "json": None if sample.row is None else json.dumps(sample.row).encode(),
        "truth.npz": sample.truth,
    }
    return {name: content for name, content in members.items() if content is not None}


def _spans(members: dict[str, bytes]) -> tuple[int, list[tuple[int, int]]]:
    """A sample's bytes in the tar, and where its image, its mask and any row or truth lie among them."""
    size, spans = 0, dict.fromkeys(("image.npy", "mask.npy"), (0, 0))
    for name, content in sorted(members.items()):  # as webdataset writes them
        spans[name] = size + tarfile.BLOCKSIZE, len(content)
        size += tarfile.BLOCKSIZE + len(content) + -len(content) % tarfile.BLOCKSIZE
    return size, [span for name, span in spans.items() if name not in ("cls", "labels.npy")]


def npy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


class PixelStatistics:
    def __init__(self) -> None:
        self.count, self.shape, self.moments = 0, [0, 0], np.zeros((2, 1))

    def add(self, sample: Sample) -> Sample:
        if sample.image is None:
            return sample
        *self.shape, channels = sample.image.shape
        counts = np.stack(
            [np.bincount(sample.image[..., at].ravel(), minlength=256) for at in range(channels)]
        )
        self.moments = self.moments + _POWERS @ counts.T / math.prod(self.shape)
        self.count += 1
        return sample

    def result(self) -> Preprocessing:
        if not self.count:
            return Preprocessing(self.shape, 0, [], [])
        mean, square = self.moments / self.count
        std = np.sqrt(np.maximum(square - mean**2, 1e-6))
        return Preprocessing(self.shape, len(mean), mean.tolist(), std.tolist())
