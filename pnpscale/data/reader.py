"""Sample numbers to arrays, read a run at a time and checked against the index."""

import json
import math
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from upath import UPath

from pnpscale.data.dataset import SPLITS, Dataset, Preprocessing, Shard, fingerprint_of
from pnpscale.data.images import load_image
from pnpscale.data.masks import MaskEncoding
from pnpscale.data.order import RUN
from pnpscale.errors import UserError
from pnpscale.storage import is_local, reaching, read_bytes

CACHE_BYTES = 512 * 2**20
DISK_CACHE_BYTES = 16 * 2**30
_LARGE_SAMPLE = 256 * 2**10  # worth a read of its own; a run of them per lane would not fit the cache
_LONGEST_GAP = 128 * 2**10  # between samples in one read; foreign shards hold other splits' samples there
_CONNECTIONS = 10  # botocore's pool

Runs = dict[int, Future[np.ndarray]]


@dataclass(frozen=True)
class Arrays:
    inputs: dict[str, np.ndarray]  # as in a `Batch`, with uint8 images
    labels: np.ndarray  # uint8
    masks: np.ndarray | None  # uint8, samples × height × width


def input_layout(preprocessing: Preprocessing) -> list[tuple[str, str, tuple[int, ...]]]:
    """The name, type and shape of each of a case's inputs."""
    size, channels, rows = preprocessing.size, preprocessing.channels, preprocessing.rows
    layout: list[tuple[str, str, tuple[int, ...]]] = (
        [("images", "u1", (size, size, channels))] if channels else []
    )
    if rows:
        layout += [("pictured", "?", ())] if channels else []
        layout += [("symbols", "i4", (rows.slots,)), ("values", "f4", (rows.slots,))]
    return layout


def check_shards(dataset: Dataset) -> None:
    """Refuse a missing or truncated shard, or an altered index, before any work starts."""

    def fault(path: UPath, shard: Shard) -> str:
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            return f"Shard {path} is missing.\n"
        return "" if size == shard.bytes else f"Shard {path} has {size} bytes, not {shard.bytes}.\n"

    paths = [path for split in SPLITS for path in dataset.shard_paths(split)]
    shards = [shard for split in SPLITS for shard in dataset.splits[split].shards]
    with reaching(dataset.root), ThreadPoolExecutor(_CONNECTIONS) as threads:
        if faults := "".join(dict.fromkeys(threads.map(fault, paths, shards))):
            raise UserError(f"{faults}Restore the shards or pack again.")
        if fingerprint_of(map(dataset.index, SPLITS)) != dataset.fingerprint:
            raise UserError(f"An index in {dataset.root} has changed since it was packed. Pack again.")


class SplitReader:
    def __init__(
        self, dataset: Dataset, split: str, with_masks: bool, preprocessing: Preprocessing | None = None
    ) -> None:
        """Rows are stored as they came, so `preprocessing` may be that of a model from other data."""
        self.index, self._split = dataset.index(split), split
        self._dataset, self._paths = dataset, dataset.shard_paths(split)
        self.preprocessing = preprocessing or dataset.preprocessing
        masks = [("masks", "u1", (self.preprocessing.size,) * 2)] if with_masks else []
        self._layout = np.dtype([*input_layout(self.preprocessing), *masks])
        self._run = RUN if self._layout.itemsize < _LARGE_SAMPLE else 1
        self._cache: OrderedDict[int, Future[np.ndarray]] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._cached_runs = CACHE_BYTES // (self._run * self._layout.itemsize)
        slow = dataset.foreign or not all(map(is_local, self._paths))
        self._disk = _DiskCache(self._run * self._layout.itemsize) if slow else None
        self._threads = ThreadPoolExecutor(_CONNECTIONS if slow else 1)
        self._batches_ahead = 8 if slow else 2

    def __len__(self) -> int:
        return len(self.index)

    def sources(self) -> list[str]:
        return self._dataset.sources(self._split)

    def read(self, samples: np.ndarray) -> Arrays:
        return self._gather(samples, self._request(samples))

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Arrays]:
        """`read` of each batch, in order, with the next few under way."""
        ahead: deque[tuple[np.ndarray, Runs]] = deque()
        for samples in batches:
            ahead.append((samples, self._request(samples)))
            if len(ahead) > self._batches_ahead:
                yield self._gather(*ahead.popleft())
        while ahead:
            yield self._gather(*ahead.popleft())

    def _request(self, samples: np.ndarray) -> Runs:
        runs = {}
        with self._cache_lock:
            for run in dict.fromkeys((samples // self._run).tolist()):
                runs[run] = (
                    self._cache.pop(run) if run in self._cache else self._threads.submit(self._load, run)
                )
            self._cache.update(runs)
            # Each lane's current run stays, whatever the budget, or it would be read once per sample.
            while len(self._cache) > max(self._cached_runs, len(samples)):
                self._cache.popitem(last=False)
        return runs

    def _gather(self, samples: np.ndarray, runs: Runs) -> Arrays:
        try:
            loaded = {run: future.result() for run, future in runs.items()}
        except BaseException:
            # Reads in the queue would each wait for a dead store, and the process would wait for them.
            with self._cache_lock:
                for future in [*runs.values(), *self._cache.values()]:
                    future.cancel()
                self._cache.clear()
            raise
        members = {}
        for name in self._layout.names or ():
            members[name] = np.empty((len(samples), *self._layout[name].shape), self._layout[name].base)
            for slot, sample in enumerate(samples.tolist()):
                members[name][slot] = loaded[sample // self._run][name][sample % self._run]
        masks = members.pop("masks", None)
        return Arrays(members, self.index["label"][samples], masks)

    def _load(self, run: int) -> np.ndarray:
        if self._disk and (content := self._disk.get(run)):
            return np.frombuffer(content, self._layout)
        rows = self.index[run * self._run : (run + 1) * self._run]
        decoded = np.zeros(self._run, self._layout)
        names, encoding = self._layout.names or (), self.preprocessing.rows
        for place, record in enumerate(self._records(rows)):
            for name in {"images", "masks"}.intersection(names):
                offset, size = rows[name.removesuffix("s")][place].tolist()
                if size:
                    decoded[name][place] = self._decode(name, record[offset : offset + size])
            if encoding:
                offset, size = rows["row"][place].tolist()
                cells = json.loads(bytes(record[offset : offset + size]))
                decoded["symbols"][place], decoded["values"][place], _ = encoding.encode(cells)
        if "pictured" in names:
            decoded["pictured"][: len(rows)] = rows["image"]["size"] > 0
        if self._disk:
            self._disk.put(run, decoded.tobytes())
        return decoded

    def _records(self, rows: np.ndarray) -> Iterator[memoryview]:
        starts = rows["record"]["offset"].astype(np.int64)
        ends = starts + rows["record"]["size"]
        apart = (rows["shard"][1:] != rows["shard"][:-1]) | (starts[1:] - ends[:-1] > _LONGEST_GAP)
        for places in np.split(np.arange(len(rows)), np.flatnonzero(apart) + 1):
            path, start = self._paths[rows["shard"][places[0]]], int(starts[places[0]])
            try:
                content = memoryview(read_bytes(path, start, int(ends[places[-1]])))
            except OSError as error:
                raise UserError(f"Shard {path} cannot be read: {error}") from None
            for offset, size, crc32 in rows["record"][places].tolist():
                record = content[offset - start : offset - start + size]
                if zlib.crc32(record) != crc32:
                    raise UserError(
                        f"Shard {path} has changed since it was packed. Restore it or pack again."
                    )
                yield record

    def _decode(self, name: str, member: memoryview) -> np.ndarray:
        shape = self._layout[name].shape
        if not self._dataset.foreign:
            return np.frombuffer(member[-math.prod(shape) :], np.uint8).reshape(shape)  # past the .npy header
        if name == "images":
            return load_image(bytes(member), shape[0], shape[2])[0]
        return MaskEncoding(**self._dataset.mask_encoding or {}).load([bytes(member)], shape[0])


class _DiskCache:
    """The first runs that fit, in a nameless file. Epochs are shuffled, so eviction would gain nothing."""

    def __init__(self, run_bytes: int) -> None:
        self._file, self._run_bytes = tempfile.TemporaryFile(), run_bytes  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Each rank of a node has a cache of its own.
        self._slots = min(DISK_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 16) // run_bytes
        self._offsets: dict[int, int] = {}
        self._lock = threading.Lock()

    def get(self, run: int) -> bytes | None:
        offset = self._offsets.get(run)
        return None if offset is None else os.pread(self._file.fileno(), self._run_bytes, offset)

    def put(self, run: int, content: bytes) -> None:
        with self._lock:
            if run not in self._offsets and len(self._offsets) < self._slots:
                offset = len(self._offsets) * self._run_bytes
                if os.pwrite(self._file.fileno(), content, offset) == len(content):
                    self._offsets[run] = offset
