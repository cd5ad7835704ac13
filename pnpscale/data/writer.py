"""Samples to WebDataset shards with an index beside them."""

import importlib
import itertools
import json
import math
import sys
import tarfile
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from upath import UPath
from zlib_ng import zlib_ng

from pnpscale.data.compression import npy_bytes, shrunk
from pnpscale.data.dataset import (
    INDEX,
    SPLITS,
    Dataset,
    Preprocessing,
    Shard,
    Split,
    fingerprint_of,
)
from pnpscale.decode.cells import Cells
from pnpscale.decode.labels import Label
from pnpscale.system.storage import make_folder, write_whole

SHARD_BYTES = 256 * 2**20
_IMPORTING = threading.Lock()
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


Written = tuple[list[Shard], np.ndarray]  # a split's shards and its index


def write_dataset(
    root: UPath,
    task: str,
    positive: list[str],
    splits: Mapping[str, Iterable[Sample]],
    shard_bytes: int = SHARD_BYTES,
) -> Dataset:
    """For generated images. The folder is complete once the caller commits the result."""
    make_folder(root)
    statistics, written = PixelStatistics(), {}
    for name in SPLITS:
        samples, shards = list(splits.get(name, ())), list[tuple[Shard, np.ndarray]]()
        for sample in samples if name == "train" else ():
            statistics.add(sample.image)
        each = -(-shard_bytes // _spans(_members(samples[0], False))[0]) if samples else 1
        for number, own in enumerate(itertools.batched(samples, each)):
            shards.append(write_shard(root / shard_name(name, number), own, INDEX))
        written[name] = numbered_shards(shards, INDEX)
    return write_indexes(root, task, positive, statistics.result(), written)


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:06d}.tar"


def numbered_shards(shards: Sequence[tuple[Shard, np.ndarray]], layout: np.dtype) -> Written:
    index = np.concatenate([np.zeros(0, layout), *(own for _, own in shards)])
    index["shard"] = np.repeat(np.arange(len(shards)), [len(own) for _, own in shards] or 0)
    return [shard for shard, _ in shards], index


def write_indexes(
    root: UPath,
    task: str,
    positive: list[str],
    preprocessing: Preprocessing,
    written: Mapping[str, Written],
) -> Dataset:
    splits = {}
    for name, (shards, index) in written.items():
        write_whole(root / f"{name}.index.npy", npy_bytes(index))
        splits[name] = Split(shards, np.bincount(index["label"], minlength=len(Label)).tolist())
    indexes = [written[name][1] for name in SPLITS]
    has_masks = any(index["mask"]["size"].any() for index in indexes)
    return Dataset(root, task, has_masks, positive, preprocessing, splits, fingerprint_of(indexes))


@cache
def webdataset() -> Any:
    """It works without torch, which takes longer to import than a small set to pack."""
    with _IMPORTING:
        if "torch" in sys.modules:
            return importlib.import_module("webdataset")
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            return importlib.import_module("webdataset")
        finally:  # whoever imports it next gets all of it
            for name in [name for name in sys.modules if name.partition(".")[0] in ("torch", "webdataset")]:
                del sys.modules[name]


def write_shard(
    path: UPath, samples: Iterable[Sample], layout: np.dtype, compress: bool = False
) -> tuple[Shard, np.ndarray]:
    own, rows, end = list[tuple[Any, ...]](), [], 0
    with tempfile.TemporaryFile() as file:
        with webdataset().TarWriter(file, "", "", encoder=False, mtime=0) as tar:
            for sample in samples:
                members = _members(sample, compress)
                tar.write({"__key__": sample.key, **members})
                size, spans = _spans(members)
                each = [sample.labels] if len(sample.labels) > 1 else []
                own.append(
                    (end, size, *spans[:2], sample.label, sample.group, *spans[2:], *sample.places, *each)
                )
                end += size
        file.seek(0)
        with path.open("wb") as shard:
            for start, size, *rest in own:
                shard.write(record := file.read(size))
                rows.append((0, (start, size, zlib_ng.crc32(record)), *rest))
            shard.write(file.read())
        return Shard(path.name, file.tell()), np.array(rows, layout)


def _members(sample: Sample, compress: bool) -> dict[str, bytes]:
    members = {
        "cls": b"%d" % sample.label,
        "labels.npy": npy_bytes(np.array(sample.labels, np.uint8)) if len(sample.labels) > 1 else None,
        "json": None if sample.row is None else json.dumps(sample.row).encode(),
        "truth.npz": sample.truth,
    }
    for name, array in (("image", sample.image), ("mask", sample.mask)):
        if array is not None:
            small = compress and shrunk(array)
            members |= {f"{name}.zst": small} if small else {f"{name}.npy": npy_bytes(array)}
    return {name: content for name, content in members.items() if content is not None}


def _spans(members: dict[str, bytes]) -> tuple[int, list[tuple[int, int]]]:
    """A sample's bytes in the tar, and where its image, its mask and any row or truth lie among them."""
    size, spans = 0, dict.fromkeys(("image", "mask"), (0, 0))
    for name, content in sorted(members.items()):  # as webdataset writes them
        spans[name.partition(".")[0]] = size + tarfile.BLOCKSIZE, len(content)
        size += tarfile.BLOCKSIZE + len(content) + -len(content) % tarfile.BLOCKSIZE
    return size, [span for name, span in spans.items() if name not in ("cls", "labels")]


@dataclass
class PixelStatistics:
    count: int = 0
    shape: list[int] = field(default_factory=lambda: [0, 0])
    moments: np.ndarray = field(default_factory=lambda: np.zeros((2, 1)))

    def add(self, image: np.ndarray | None) -> None:
        """Volumes are scaled by their plan instead."""
        if image is not None and image.dtype == np.uint8:
            *shape, channels = image.shape
            counts = np.stack([np.bincount(image[..., at].ravel(), minlength=256) for at in range(channels)])
            self.join(PixelStatistics(1, shape, _POWERS @ counts.T / math.prod(shape)))

    def join(self, other: "PixelStatistics") -> None:
        if other.count:
            self.count += other.count
            self.shape = other.shape
            self.moments = self.moments + other.moments

    def result(self) -> Preprocessing:
        if not self.count:
            return Preprocessing(self.shape, 0, [], [])
        mean, square = self.moments / self.count
        std = np.sqrt(np.maximum(square - mean**2, 1e-6))
        return Preprocessing(self.shape, len(mean), mean.tolist(), std.tolist())
