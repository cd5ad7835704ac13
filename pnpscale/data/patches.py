"""Volumes with masks, each of its own shape: read whole, or a patch at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from pnpscale.data.dataset import Dataset
from pnpscale.data.reader import CACHE_BYTES, Arrays, Decoder, SplitReader, stored_array
from pnpscale.decode.labels import Label
from pnpscale.system.storage import CONNECTIONS, read_bytes

FOREGROUND = 0.5  # the share of patches that are drawn around P
READ_WHOLE = 2**23  # bytes. Of a larger sample only the patch's rows are read, so its checksum is not.


class PatchReader(SplitReader):
    in_patches = True

    def __init__(self, dataset: Dataset, split: str, decoders: Sequence[Decoder], patch: list[int]) -> None:
        super().__init__(dataset, split, decoders)
        self._patch, self._questions = np.array(patch), max(len(dataset.questions), 1)
        largest = min(int(self.index["record"]["size"].max(initial=1)), READ_WHOLE)
        self._small = lru_cache(CACHE_BYTES // largest)(self._whole)
        self._rows = ThreadPoolExecutor(CONNECTIONS)

    def stream(
        self, batches: Iterable[np.ndarray], seeds: Iterable[np.ndarray] | None = None
    ) -> Iterator[Arrays]:
        """Each case's seed places its patch. Without seeds a batch is one whole volume."""
        each: Iterable[np.ndarray | None] = itertools.repeat(None) if seeds is None else seeds
        for samples, own in zip(batches, each, strict=False):
            cases = map(self._whole, samples) if own is None else map(self._placed, samples, own)
            images, masks = map(np.stack, zip(*cases, strict=True))
            yield {"images": images, "masks": masks if self._questions > 1 else masks[:, 0]}

    def _whole(self, sample: int) -> tuple[np.ndarray, np.ndarray]:
        ((image, mask),) = self.members(np.array([sample]), "image", "mask")
        shape = self.index["shape"][sample].tolist()
        voxels = stored_array(image, (*shape, self.dataset.preprocessing.channels), np.float16)
        return voxels, stored_array(mask, (self._questions, *shape))

    def _placed(self, sample: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """What lies outside the volume is 0, and does not count."""
        row, random, patch = self.index[sample], np.random.default_rng(seed), self._patch
        spare = row["shape"].astype(int) - patch
        ends = np.minimum(spare, 0), np.maximum(spare, 0)
        first = random.integers(*ends, endpoint=True)
        if row["label"] == Label.P and random.random() < FOREGROUND:
            first = (random.choice(row["points"]) - random.integers(patch // 4, patch - patch // 4)).clip(
                *ends
            )
        box = tuple(map(slice, first.clip(0), np.minimum(first + patch, row["shape"])))
        if row["record"]["size"] <= READ_WHOLE:
            image, masks = self._small(int(sample))
            image, masks = image[box], masks[:, *box]
        else:
            image = self._box(row, "image", box, 1, self.dataset.preprocessing.channels, np.float16)[0]
            masks = self._box(row, "mask", box, self._questions, 1, np.uint8)[..., 0]
        padding = [
            (own.start - at, at + side - own.stop) for own, at, side in zip(box, first, patch, strict=True)
        ]
        return np.pad(image, [*padding, (0, 0)]), np.pad(
            masks, [(0, 0), *padding], constant_values=Label.IGNORE
        )

    def _box(
        self, row: np.void, member: str, box: tuple[slice, ...], count: int, channels: int, kind: type
    ) -> np.ndarray:
        """Of a member that holds `count` volumes, with one request for the rows of each slice."""
        (depth, height, width), (slices, rows, columns) = row["shape"].tolist(), box
        line = width * channels * np.dtype(kind).itemsize
        start = (
            int(row["record"]["offset"]) + sum(row[member].tolist()) - math.prod((count, depth, height, line))
        )

        def read(place: tuple[int, int]) -> np.ndarray:
            at = start + (place[0] * depth + place[1]) * height * line
            content = read_bytes(
                self._paths[row["shard"]], at + int(rows.start) * line, at + int(rows.stop) * line
            )
            return np.frombuffer(content, kind).reshape(-1, width, channels)[:, columns]

        parts = np.stack(list(self._rows.map(read, itertools.product(range(count), range(depth)[slices]))))
        return parts.reshape(count, -1, *parts.shape[1:])
