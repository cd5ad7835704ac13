"""Arrays and other values that are kept out of memory."""

import io
import math
import os
import pickle
import tempfile
import threading
import uuid
import weakref
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from upath import UPath

from pnpscale.system.storage import make_folder, read_bytes


class Place(NamedTuple):
    file: str
    offset: int
    shape: tuple[int, ...]


class Spool:
    """Bytes that pass from one stage of a command to the next. Each task writes one file of `folder`."""

    def __init__(self, folder: UPath) -> None:
        self.folder, self.name = folder, uuid.uuid4().hex
        self._written, self._lock = io.BytesIO(), threading.Lock()

    def write(self, array: np.ndarray) -> Place:
        with self._lock:
            place = Place(self.name, self._written.tell(), array.shape)
            self._written.write(array.tobytes())
        return place

    def save(self) -> None:
        if self._written.tell():
            make_folder(self.folder)
            (self.folder / self.name).write_bytes(self._written.getvalue())

    def read(self, place: Place | None) -> np.ndarray:
        assert place
        content = read_bytes(
            _path(self.folder, place.file), place.offset, place.offset + math.prod(place.shape)
        )
        return np.frombuffer(content, np.uint8).reshape(place.shape)


@lru_cache(maxsize=4096)
def _path(folder: UPath, name: str) -> UPath:
    return folder / name


class DiskRows:
    """An array that grows by rows, in a nameless file. A memory map would count as the process's memory."""

    def __init__(self) -> None:
        self._file, self._count = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def extend(self, rows: np.ndarray) -> None:
        self._row, self._count = np.dtype((rows.dtype, rows.shape[1:])), self._count + len(rows)
        self._file.write(rows.tobytes())

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        file, size = self._file.fileno(), self._row.itemsize
        runs = [(size, at * size) for at in numbers.tolist()]
        if (np.diff(numbers) == 1).all():
            runs = [(size * len(numbers), int(numbers[0]) * size)]
        return np.frombuffer(b"".join([os.pread(file, *run) for run in runs]), self._row)


class DiskList[Value]:
    """Values by their numbers, in a nameless file. Another process gets none of them."""

    def __init__(self) -> None:
        self._file, self._ends = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, value: Value) -> int:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(value)))
        return len(self._ends) - 2

    def __getitem__(self, number: int) -> Value:
        self._file.flush()
        start, end = self._ends[number : number + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Loaded[Value](Mapping[str, Value]):
    """Each value is loaded when it is asked for, and is not kept."""

    def __init__(self, names: Collection[str], load: Callable[[str], Value]) -> None:
        self._names, self._load = dict.fromkeys(names), load

    def __getitem__(self, name: str) -> Value:
        return self._load(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
