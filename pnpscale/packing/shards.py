"""The plan made into shards. Each is one task, and what it holds does not depend on the workers."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from upath import UPath

from pnpscale.data.dataset import SPLITS, Shard
from pnpscale.data.writer import SHARD_BYTES, PixelStatistics, Sample, Written, numbered_shards, write_shard
from pnpscale.decode.images import with_channels
from pnpscale.packing.items import Item
from pnpscale.system.spool import Place, Spool
from pnpscale.system.storage import is_local
from pnpscale.system.workers import Workers, overlapped

LEAST_SHARD_BYTES, USUAL_SHARDS = 2**25, 64  # so that a set of middling size keeps many workers busy
HEADER_BYTES = 3072  # about what a tar adds to a sample


@dataclass(frozen=True)
class Spooled:
    """How cases that have been decoded become samples. `StoredVolumes` is its like."""

    channels: int
    with_rows: bool

    def size(self, item: Item) -> int:
        places = filter(None, (item.pixels, item.mask, item.truth))
        return sum(math.prod(place.shape) for place in places) + len(repr(item.row))

    def needed(self, item: Item) -> Item:
        """What a worker must be told of it."""
        rows = [item.row or {}] if self.with_rows else []
        return dataclasses.replace(item, image=None, masks=(), rows=rows, row_number=0)

    def samples(self, spool: Spool, items: list[Item]) -> Iterator[Sample]:
        def sample(item: Item) -> Sample:
            image = item.pixels and with_channels(spool.read(item.pixels), self.channels)
            mask, truth = item.mask and spool.read(item.mask), item.truth and spool.read(item.truth).tobytes()
            return Sample("", image, item.label, item.group, mask, item.row, truth, item.labels)

        return overlapped(sample, items, not is_local(spool.folder))


def key_of(number: int) -> str:
    return f"s{number:08d}"


def write_shards(
    folder: UPath, items: list[Item], source: Spooled, layout: np.dtype, compress: bool, workers: Workers
) -> tuple[dict[str, Written], PixelStatistics]:
    """`items` are in the order of their splits. The statistics are of the training split."""
    sizes = np.fromiter(map(source.size, items), np.int64) + HEADER_BYTES
    limit = np.clip(sizes.sum() // USUAL_SHARDS, LEAST_SHARD_BYTES, SHARD_BYTES)
    spans, first = list[range](), 0
    for _, own in itertools.groupby(items, lambda item: item.split):
        own_sizes = sizes[first : first + sum(1 for _ in own)]
        starts = np.flatnonzero(np.diff((own_sizes.cumsum() - own_sizes) // limit, prepend=-1))
        spans += itertools.starmap(range, itertools.pairwise(first + np.append(starts, len(own_sizes))))
        first += len(own_sizes)
    tasks = ((span.start, [source.needed(items[at]) for at in span]) for span in spans)
    results = workers.map(partial(_write, folder, source.samples, layout, compress), tasks, "Writing shards")
    written, statistics = {split: list[tuple[Shard, np.ndarray]]() for split in SPLITS}, PixelStatistics()
    for span, (shard, index, own_statistics) in zip(spans, results, strict=True):
        written[str(items[span.start].split)].append((shard, index))
        statistics.join(own_statistics)
    return {split: numbered_shards(own, layout) for split, own in written.items()}, statistics


def statistics_of(items: list[Item], channels: int, workers: Workers) -> PixelStatistics:
    statistics = PixelStatistics()
    places = itertools.batched((item.pixels for item in items), 1024)
    for own in workers.map(partial(_statistics, channels), places, "Measuring pixels"):
        statistics.join(own)
    return statistics


def _statistics(channels: int, spool: Spool, places: tuple[Place | None, ...]) -> PixelStatistics:
    statistics = PixelStatistics()
    for pixels in overlapped(spool.read, places, not is_local(spool.folder)):
        statistics.add(with_channels(pixels, channels))
    return statistics


def _write(
    folder: UPath,
    samples: Callable[[Spool, list[Item]], Iterator[Sample]],
    layout: np.dtype,
    compress: bool,
    spool: Spool,
    task: tuple[int, list[Item]],
) -> tuple[Shard, np.ndarray, PixelStatistics]:
    """Under a name of its own, since a worker that Ray has given up may still be writing the same."""
    (first, items), statistics = task, PixelStatistics()

    def keyed() -> Iterator[Sample]:
        for number, sample in enumerate(samples(spool, items), first):
            if items[0].split == "train":
                statistics.add(sample.image)
            yield dataclasses.replace(sample, key=key_of(number))

    return *write_shard(folder / f"{spool.name}.tar", keyed(), layout, compress), statistics
