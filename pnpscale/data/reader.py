"""Sample numbers to arrays, read a run at a time and checked against the index."""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from pnpscale.data.dataset import Dataset
from pnpscale.data.order import RUN
from pnpscale.errors import UserError

CACHE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Arrays:
    images: np.ndarray  # uint8, samples × height × width × channels
    labels: np.ndarray  # uint8
    masks: np.ndarray | None  # uint8, samples × height × width


def check_shards(dataset: Dataset) -> None:
    """Refuse a missing or truncated shard before any work starts."""
    for shard in (shard for split in dataset.splits.values() for shard in split.shards):
        path = dataset.root / shard.name
        if not path.exists() or path.stat().st_size != shard.bytes:
            raise UserError(f"Shard {path} is missing or is not the {shard.bytes} bytes that were packed.")


class SplitReader:
    def __init__(self, dataset: Dataset, split: str, with_masks: bool) -> None:
        self.index = dataset.index(split)
        self._paths = [dataset.root / shard.name for shard in dataset.splits[split].shards]
        size = dataset.preprocessing.size
        self._shapes: dict[str, tuple[int, ...]] = {"image": (size, size, dataset.preprocessing.channels)}
        if with_masks:
            self._shapes["mask"] = (size, size)
        self._cache: OrderedDict[int, dict[str, np.ndarray]] = OrderedDict()
        self._cached_runs = CACHE_BYTES // (RUN * sum(int(np.prod(shape)) for shape in self._shapes.values()))

    def __len__(self) -> int:
        return len(self.index)

    def read(self, samples: np.ndarray) -> Arrays:
        members = {name: np.empty((len(samples), *shape), np.uint8) for name, shape in self._shapes.items()}
        for slot, sample in enumerate(samples.tolist()):
            run, place = divmod(sample, RUN)
            if run not in self._cache:
                self._cache[run] = self._read_run(run)
            self._cache.move_to_end(run)
            for name, arrays in members.items():
                arrays[slot] = self._cache[run][name][place]
        while len(self._cache) > max(self._cached_runs, len(samples)):
            self._cache.popitem(last=False)
        return Arrays(members["image"], self.index["label"][samples], members.get("mask"))

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Arrays]:
        """`read` of each batch, in order, with the next one under way."""
        with ThreadPoolExecutor(1) as thread:
            pending = None
            for samples in batches:
                ready, pending = pending, thread.submit(self.read, samples)
                if ready:
                    yield ready.result()
            if pending:
                yield pending.result()

    def _read_run(self, run: int) -> dict[str, np.ndarray]:
        rows = self.index[run * RUN : (run + 1) * RUN]
        members = {name: np.empty((len(rows), *shape), np.uint8) for name, shape in self._shapes.items()}
        for shard in np.unique(rows["shard"]):
            places, path = np.flatnonzero(rows["shard"] == shard), self._paths[shard]
            spans = np.concatenate([rows[name][places] for name in members])
            start, end = int(spans["offset"].min()), int((spans["offset"] + spans["size"]).max())
            content = memoryview(path.fs.cat_file(path.path, start, end))
            for name, arrays in members.items():
                for place, (offset, size, crc32) in zip(places, rows[name][places].tolist(), strict=True):
                    member = content[offset - start : offset - start + size]
                    if zlib.crc32(member) != crc32:
                        raise UserError(
                            f"Shard {path} has changed since it was packed. Restore it or pack again."
                        )
                    pixels = np.frombuffer(member[-arrays[place].size :], np.uint8)  # past the .npy header
                    arrays[place] = pixels.reshape(self._shapes[name])
        return members
