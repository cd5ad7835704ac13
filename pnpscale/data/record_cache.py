"""Arrays of one size by their numbers, in files that all of a machine's workers share."""

import contextlib
import fcntl
import math
import os
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

SPARE_BYTES = 2**32  # of the disk, which are never filled
LARGEST_FILE = 2**43  # that ext4 takes, however sparse


class RecordCache:
    """A record has a fixed place and a checksum, so that one which is missing or half written is a miss."""

    def __init__(self, name: str, folder: Path | None = None, most_bytes: float = math.inf) -> None:
        """Without a folder its files go with the last process that uses them, however that ends."""
        self._name, self._folder, self._most_bytes = name, folder, most_bytes
        self._files, self._lock = dict[int, int](), threading.Lock()

    def get(self, view: int, case: int, into: np.ndarray) -> bool:
        content, checksum = into.data.cast("B"), bytearray(4)
        read = os.preadv(self._file(view), [content, checksum], case * (into.nbytes + 4))
        return read == into.nbytes + 4 and checksum == _checksum(content)

    def put(self, view: int, case: int, record: np.ndarray) -> None:
        """The first that fit are kept. Epochs are shuffled, so eviction would gain nothing."""
        file, content, place = self._file(view), record.data.cast("B"), case * (record.nbytes + 4)
        disk, used = os.fstatvfs(file), 512 * os.fstat(file).st_blocks
        if disk.f_bavail * disk.f_frsize > SPARE_BYTES and used < self._most_bytes and place < LARGEST_FILE:
            os.pwritev(file, [content, _checksum(content)], place)

    def _file(self, view: int) -> int:
        with self._lock:
            if view not in self._files:
                name = f"pnpscale-{self._name}-view{view}"
                if self._folder:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    self._files[view] = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666)
                else:
                    self._files[view] = _nameless(f"{name}.")
                weakref.finalize(self, os.close, self._files[view])
            return self._files[view]


def _nameless(prefix: str) -> int:
    """The deleted file that one of this user's processes holds open, or else a new one."""
    folder = os.open(tempfile.gettempdir(), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # since ranks start together
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it has ended
                for link in (process / "fd").iterdir() if process.stat().st_uid == os.getuid() else ():
                    with contextlib.suppress(OSError):
                        if link.readlink().name.startswith(prefix):
                            return os.open(link, os.O_RDWR)
        file, path = tempfile.mkstemp(prefix=prefix)
        Path(path).unlink()
        return file
    finally:
        os.close(folder)


def _checksum(content: memoryview) -> bytes:
    return zlib_ng.crc32(content).to_bytes(4, "little")
