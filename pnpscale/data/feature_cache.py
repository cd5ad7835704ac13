"""What a frozen network made of each view of each case, in files that all of a machine's workers share."""

import os
import shutil
import weakref
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

SPARE_BYTES = 2**32  # of the disk, which are never filled


class FeatureCache:
    """A record has a fixed place and a checksum, so that one which is missing or half written is a miss."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._files = folder, dict[int, int]()

    def get(self, view: int, case: int, into: np.ndarray) -> bool:
        content, checksum = into.data.cast("B"), bytearray(4)
        read = os.preadv(self._file(view), [content, checksum], case * (into.nbytes + 4))
        return read == into.nbytes + 4 and checksum == _checksum(content)

    def put(self, view: int, case: int, features: np.ndarray) -> None:
        if shutil.disk_usage(self._folder).free > SPARE_BYTES:
            content = features.data.cast("B")
            os.pwritev(self._file(view), [content, _checksum(content)], case * (features.nbytes + 4))

    def _file(self, view: int) -> int:
        if view not in self._files:
            self._files[view] = os.open(self._folder / f"view{view}", os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, self._files[view])
        return self._files[view]


def _checksum(content: memoryview) -> bytes:
    return zlib_ng.crc32(content).to_bytes(4, "little")
