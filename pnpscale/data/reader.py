"""Sample numbers to arrays, checked against the index. Neighbours that are due soon share a read."""

import hashlib
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from upath import UPath
from zlib_ng import zlib_ng

from pnpscale.data.compression import expanded
from pnpscale.data.dataset import SPLITS, Dataset, Shard, fingerprint_of
from pnpscale.data.order import RUN
from pnpscale.data.record_cache import RecordCache
from pnpscale.system.errors import Unreachable, UserError
from pnpscale.system.storage import CONNECTIONS, is_local, read_bytes, reporting_outages

CACHE_BYTES = 512 * 2**20
DISK_CACHE_BYTES = 64 * 2**30  # on each machine
_LARGE_SAMPLE = 256 * 2**10  # worth a read of its own; a run of them per lane would not fit in memory
_LOCAL_READ = 2**20  # bytes. Requests cost little there, and holding more for each lane is slower.
_MEMBERS_BYTES = 2**24
_SPARE = 0.25  # the unwanted bytes that may be read to save requests, as a share of the wanted ones
_CASE_OVERHEAD = 256  # Python's bytes for each cached case

Arrays = dict[str, np.ndarray]
Case = Arrays | np.ndarray  # with an entry, or a field, per input
Cases = dict[int, Case]  # by sample number
Reads = dict[int, Future[Cases]]  # by sample number, the read that brings it


class Decoder(ABC):
    """Turns one member of each sample into arrays."""

    member: str
    layout: list[tuple[str, str, tuple[int, ...]]]  # the name, type and shape of each array
    settings: object = None  # all else that decides what it makes of a sample
    cached = False  # it needs to be told each sample's number, as `cases`
    sorts_by_length = False  # a batch is padded to its longest case, so like lengths belong together

    @abstractmethod
    def decode(self, content: memoryview, dataset: Dataset) -> Arrays:
        """`content` is empty where a sample lacks the member."""

    def trimmed(self, batch: Arrays) -> Arrays:
        """Without the padding that all of the cases have."""
        return batch


def stored_array(content: memoryview, shape: tuple[int, ...], kind: type = np.uint8) -> np.ndarray:
    size = math.prod(shape) * np.dtype(kind).itemsize
    return np.frombuffer(content[-size:], kind).reshape(shape)  # past the .npy header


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
    with reporting_outages(dataset.root), ThreadPoolExecutor(CONNECTIONS) as threads:
        if faults := "".join(dict.fromkeys(threads.map(fault, paths, shards))):
            raise UserError(f"{faults}Restore the shards or pack again.")
        if fingerprint_of(map(dataset.index, SPLITS)) != dataset.fingerprint:
            raise UserError(f"An index in {dataset.root} has changed since it was packed. Pack again.")


class SplitReader:
    in_patches = False  # its cases differ in shape, and `stream` takes seeds that cut patches from them

    def __init__(self, dataset: Dataset, split: str, decoders: Sequence[Decoder] = ()) -> None:
        self.index, self._split, self.decoders = dataset.index(split), split, decoders
        self.dataset, self._paths = dataset, dataset.shard_paths(split)
        self._layout = np.dtype([array for decoder in decoders for array in decoder.layout])
        self._cache: OrderedDict[int, Case] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._most_cached = CACHE_BYTES // (self._layout.itemsize + _CASE_OVERHEAD)
        slow = dataset.foreign or not all(map(is_local, self._paths))
        fitting = RUN if slow else min(max(_LOCAL_READ // (self._layout.itemsize + 1), RUN // 4), RUN)
        self._run = 2 ** int(math.log2(fitting)) if self._layout.itemsize < _LARGE_SAMPLE else 1
        made = (
            dataset.fingerprint,
            str(dataset.root),
            self._layout,
            [decoder.settings for decoder in decoders],
        )
        name = hashlib.sha256(repr(made).encode()).hexdigest()[:16]
        self._disk = RecordCache(name, most_bytes=DISK_CACHE_BYTES) if slow and decoders else None
        self._tells_numbers = any(decoder.cached for decoder in decoders)
        self._numbers = dataset.numbers(split) if self._disk or self._tells_numbers else np.zeros(0, int)
        # Where a record is little more than its case, a view of it spares a copy.
        record_bytes = self.index["record"]["size"].max(initial=0)
        self._keeps_records = not slow and record_bytes < 1.1 * self._layout.itemsize
        self._threads = ThreadPoolExecutor(CONNECTIONS if slow else 1)
        self._batches_ahead = 8 if slow else 2

    def __len__(self) -> int:
        return len(self.index)

    def sources(self) -> list[str]:
        return self.dataset.sources(self._split)

    def read(self, samples: np.ndarray) -> Arrays:
        return next(self.stream([samples]))

    def members(self, samples: np.ndarray, *names: str) -> Iterator[list[memoryview]]:
        """The stored bytes of some of each sample's members."""
        at_once = max(_MEMBERS_BYTES // int(self.index["record"]["size"][samples].max(initial=1)), 1)
        for start in range(0, len(samples), at_once):
            rows = self.index[samples[start : start + at_once]]
            spans = zip(*(rows[name].tolist() for name in names), strict=True)
            for own, record in zip(spans, self._records(rows), strict=True):
                yield [expanded(record[offset : offset + size]) for offset, size in own]

    def stream(
        self, batches: Iterable[np.ndarray], seeds: Iterable[np.ndarray] | None = None
    ) -> Iterator[Arrays]:
        """`read` of each batch, in order, with the next few under way."""
        batches, reads = iter(batches), Reads()
        soon = deque(itertools.islice(batches, RUN))  # a lane takes as many steps to use up a run
        requested: deque[tuple[np.ndarray, Cases, Reads]] = deque()
        try:
            while soon or requested:
                while soon and len(requested) <= self._batches_ahead:
                    requested.append((soon[0], *self._request(soon, reads)))
                    soon.popleft()
                    soon.extend(itertools.islice(batches, 1))
                samples, cases, awaited = requested.popleft()
                for sample, read in awaited.items():
                    cases[sample] = read.result()[sample]
                    reads.pop(sample, None)
                yield self._gather(samples, cases)
        finally:
            # Reads in the queue would each wait for a dead store, and the process would wait for them.
            for read in reads.values():
                read.cancel()

    def _request(self, soon: deque[np.ndarray], reads: Reads) -> tuple[Cases, Reads]:
        """The first batch's cached cases, and the reads of its others. New reads are added to `reads`."""
        samples = soon[0].tolist()
        with self._cache_lock:
            cached = {sample: self._cache[sample] for sample in samples if sample in self._cache}
            if runs := [each // self._run for each in samples if each not in cached and each not in reads]:
                due = np.concatenate(soon)
                neighbours = np.unique(due[np.isin(due // self._run, runs)]).tolist()
                lacking = [each for each in neighbours if each not in self._cache and each not in reads]
                for _, together in itertools.groupby(lacking, lambda sample: sample // self._run):
                    wanted = list(together)
                    reads |= dict.fromkeys(wanted, self._threads.submit(self._load, wanted))
        return cached, {sample: reads[sample] for sample in samples if sample not in cached}

    def _gather(self, samples: np.ndarray, cases: Cases) -> Arrays:
        with self._cache_lock:
            for sample, case in cases.items():
                self._cache[sample] = case
                self._cache.move_to_end(sample)
            while len(self._cache) > self._most_cached:
                self._cache.popitem(last=False)
        members = {}
        for name in self._layout.names or ():
            members[name] = np.empty((len(samples), *self._layout[name].shape), self._layout[name].base)
            for slot, sample in enumerate(samples.tolist()):
                members[name][slot] = cases[sample][name]
        members |= {"cases": self._numbers[samples]} if self._tells_numbers else {}
        return members | {"labels": self.index["labels" if self.dataset.questions else "label"][samples]}

    def _load(self, samples: list[int]) -> Cases:
        cases: Cases = {}
        for sample in samples if self._disk else ():
            if self._disk and self._disk.get(
                0, self._numbers[sample], kept := np.empty(self._layout.itemsize, np.uint8)
            ):
                cases[sample] = np.ndarray((), self._layout, kept.data)
        if lacking := [sample for sample in samples if sample not in cases]:
            rows = self.index[lacking]
            for sample, row, record in zip(lacking, rows, self._records(rows), strict=True):
                cases[sample] = inputs = self._inputs(row, record)
                if not self._keeps_records:
                    cases[sample] = np.array(tuple(map(inputs.get, self._layout.names or ())), self._layout)
                if self._disk:
                    self._disk.put(
                        0, self._numbers[sample], np.asarray(cases[sample]).reshape(1).view(np.uint8)
                    )
        return cases

    def _inputs(self, row: np.void, record: memoryview) -> Arrays:
        case: Arrays = {}
        for decoder in self.decoders:
            offset, size = row[decoder.member].tolist()
            case |= decoder.decode(expanded(record[offset : offset + size]), self.dataset)
        return case

    def _records(self, rows: np.ndarray) -> Iterator[memoryview]:
        starts = rows["record"]["offset"].astype(np.int64)
        ends = starts + rows["record"]["size"]
        follows = (rows["shard"][1:] == rows["shard"][:-1]) & (starts[1:] >= ends[:-1])
        gaps = np.where(follows, starts[1:] - ends[:-1], np.inf)
        shortest_first = np.argsort(gaps)
        apart = shortest_first[gaps[shortest_first].cumsum() > _SPARE * (ends - starts).sum()]
        for first, last in itertools.pairwise([0, *sorted(apart + 1), len(rows)]):
            path, start = self._paths[rows["shard"][first]], int(starts[first])
            try:
                content = memoryview(read_bytes(path, start, int(ends[last - 1])))
            except OSError as error:
                kind = UserError if isinstance(error, FileNotFoundError | PermissionError) else Unreachable
                raise kind(f"Shard {path} cannot be read: {error}") from None
            for offset, size, crc32 in rows["record"][first:last].tolist():
                record = content[offset - start : offset - start + size]
                if zlib_ng.crc32(record) != crc32:  # three times as fast as zlib
                    raise UserError(
                        f"Shard {path} has changed since it was packed. Restore it or pack again."
                    )
                yield record
