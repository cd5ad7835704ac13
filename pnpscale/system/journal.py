"""The JSON-lines files of a run: written by rank 0, followed by the progress display."""

import errno
import json
import time
from collections.abc import Callable
from typing import Any

from upath import UPath

from pnpscale.system.storage import is_local, write_whole

FLUSH_SECONDS = 1.0  # appending to an object store rewrites the object


class Journal:
    def __init__(
        self, path: UPath, resumed_at: int, writes: bool, copy_to: Callable[[dict[str, Any]], None]
    ) -> None:
        """Cuts the file back to the checkpoint's step."""
        self._path, self._writes, self._flushed = path, writes, 0.0
        self._copy_to = copy_to
        self._pending: list[bytes] = []
        if writes:
            kept = [record for record in Follower(path).new_records() if record["step"] <= resumed_at]
            self._stored = b"".join(map(_line, kept))
            write_whole(path, self._stored)

    def add(self, *records: dict[str, Any]) -> None:
        if self._writes:
            for record in records:
                self._pending.append(_line(record))
                self._copy_to(record)
            if time.monotonic() - self._flushed > FLUSH_SECONDS:
                self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        if is_local(self._path):
            with self._path.open("ab") as file:
                file.write(b"".join(self._pending))
        else:  # object stores cannot append, and gcsfs would quietly overwrite
            self._stored += b"".join(self._pending)
            write_whole(self._path, self._stored)
        self._pending, self._flushed = [], time.monotonic()


class Follower:
    def __init__(self, path: UPath) -> None:
        self._path, self._start, self._last_line = path, 0, b""

    def new_records(self) -> list[dict[str, Any]]:
        """What was added since the last call; or all records, if a resume has cut the file back."""
        size = self._path.stat().st_size if self._path.exists() else 0
        try:
            content = (
                self._path.fs.cat_file(self._path.path, start=self._start) if size > self._start else b""
            )
        except OSError as error:
            if error.errno != errno.EINVAL:  # as S3 answers if the file has just been cut back
                raise
            content = b""
        if not content.startswith(self._last_line):
            self._start, self._last_line = 0, b""
            return self.new_records()
        lines = content[: content.rfind(b"\n") + 1].splitlines(keepends=True)
        new = lines[1:] if self._last_line else lines
        if lines:
            self._start, self._last_line = self._start + sum(map(len, lines[:-1])), lines[-1]
        return [json.loads(line) for line in new]


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
