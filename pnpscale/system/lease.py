"""One writer per place. The command renews a file there, and its workers exit unless they see that.

Clocks are never compared across machines: a lease is alive while its content keeps changing.
On S3 and GCS, each write is conditional on the version that was read before it.
"""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil
from upath import UPath

from pnpscale.system.errors import Unreachable, UserError
from pnpscale.system.storage import is_local, is_s3, reporting_outages, write_json, write_new, write_whole

NAME, ATTEMPT, SECONDS = ".lease", ".attempt", 30.0
RENEWALS = 15  # within a lease's length
WORKERS_SHARE = 2 / 3  # of that length, after which workers that see no renewal exit
# What a missed renewal or look raises. Stores have errors of their own: gcsfs's HttpError is no OSError.
_MISSED = Exception
_UNVERSIONED = ""


class Lease:
    def __init__(
        self, folder: UPath, seconds: float = SECONDS, private: bool = True, name: str = NAME
    ) -> None:
        self.folder, self.seconds, self._path = folder, seconds, folder / name
        self._command = uuid.uuid4().hex
        self._record: dict[str, Any] = {
            "command": self._command,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "seconds": seconds,
            # A private Ray's workers end with this process, so whoever sees it gone need not wait.
            "process_table": _process_table() if private else None,
        }
        self._lock, self._released = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._taken = False

    def __enter__(self) -> Self:
        self._made_folder = is_local(self.folder) and not self.folder.exists()
        abandoned = self._outwait()
        try:
            with reporting_outages(self.folder):
                self._take(abandoned)
        except FileNotFoundError as error:
            raise UserError(f"{self.folder} cannot be written: {error}. Check its name.") from None
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(_MISSED):  # it expires anyway
            if _read(self._path).get("command") == self._command:
                self._path.unlink()
            if self._made_folder:
                Path(self.folder.path).rmdir()  # only if the command left nothing

    def new_term(self) -> str:
        """Dismiss all earlier workers. Returns the name under which new ones may write."""
        term = uuid.uuid4().hex
        self.renew(term=term, stop=False)
        return term

    @property
    def stopping(self) -> bool:
        return bool(self._record.get("stop"))

    def request_stop(self) -> None:
        if not self.stopping:
            with contextlib.suppress(_MISSED):  # the next renewal carries it
                self.renew(stop=True)

    def check(self) -> None:
        if self._taken:
            raise UserError(f"Another command has taken over {self.folder}. Give each its own folder.")

    def renew(self, **changes: object) -> None:
        with self._lock, reporting_outages(self.folder):
            self._record |= changes
            for _ in range(3):  # a write of our own that arrives late also fails the condition
                version = _version(self._path)
                self._taken |= _read(self._path).get("command", self._command) != self._command
                self.check()
                if _write(self._path, self._content(), version):
                    return
            raise Unreachable(f"{self._path} could not be renewed: the store refuses conditional writes.")

    def _content(self) -> bytes:
        return json.dumps(self._record | {"renewed": time.time()}).encode()

    def _take(self, abandoned: dict[str, Any] | None) -> None:
        version = None
        if abandoned is not None:
            version = _version(self._path)
            if _read(self._path) != abandoned:
                version = None
            elif version == _UNVERSIONED:  # then creating the file anew is what decides
                self._path.unlink(missing_ok=True)
                version = None
        if not _write(self._path, self._content(), version):
            held = _read(self._path)
            if held.get("command") != self._command:  # a request that was sent twice fails on itself
                raise self._in_use(held)

    def _keep_renewing(self) -> None:
        while not self._released.wait(self.seconds / RENEWALS):
            with contextlib.suppress(_MISSED):  # if that lasts, the workers exit
                self.renew()

    def _outwait(self) -> dict[str, Any] | None:
        """Refuse a place in use. Returns a killed command's lease, once its workers must have exited."""
        held = _read(self._path)
        if held.get("process_table") == _process_table():
            if _is_running(held["pid"], since=held.get("renewed", time.time())):
                raise self._in_use(held)
        elif held or (is_local(self._path) and self._path.exists()):  # it may be empty as yet
            seconds = held.get("seconds", 1)
            print(
                f"Waiting up to {seconds:g} s to see whether {_holder(held)} still works there.", flush=True
            )
            deadline = time.monotonic() + seconds
            while (now := _read(self._path)) == held and time.monotonic() < deadline:
                time.sleep(seconds / RENEWALS)
            if now and now != held:
                raise self._in_use(now)
        else:
            return None
        return held

    def _in_use(self, held: dict[str, Any]) -> UserError:
        return UserError(f"{self.folder} is in use by {_holder(held)}. Stop that, or choose another folder.")


def _holder(held: dict[str, Any]) -> str:
    return f"process {held['pid']} on {held['host']}" if held else "another command"


def begin_attempt(folder: UPath, term: str, attempt: str) -> bool:
    """Dismiss the workers that Ray has replaced within this term. Returns whether there were any."""
    earlier = _read(folder / ATTEMPT)
    write_json(folder / ATTEMPT, {"term": term, "attempt": attempt})
    return earlier.get("term") == term


def follow(
    folder: UPath, term: str, seconds: float, poll_seconds: float, attempt: str = ""
) -> Callable[[], bool]:
    """End this worker's process when its term is over. Returns a test for the command's request to stop."""
    seen: dict[str, Any] = {}
    renewed = threading.Event()

    def poll() -> None:
        nonlocal seen
        with contextlib.suppress(_MISSED):
            before, seen = seen, _read(folder / NAME)
            if seen.get("term") != term or (attempt and _read(folder / ATTEMPT).get("attempt") != attempt):
                _leave("its command has ended or replaced it")
            if seen != before:
                renewed.set()

    def keep_polling() -> None:
        while True:
            time.sleep(poll_seconds)
            poll()

    def keep_time() -> None:  # apart, because a read can hang for minutes
        while renewed.wait(seconds * WORKERS_SHARE):
            renewed.clear()
        _leave("its command shows no sign of life")

    threading.Thread(target=keep_time, daemon=True).start()
    poll()
    threading.Thread(target=keep_polling, daemon=True).start()
    return lambda: bool(seen.get("stop"))


def is_current(folder: UPath, term: str) -> bool:
    """Whether work may still be started in this term."""
    held = _read(folder / NAME)
    return held.get("term") == term and not held["stop"]


def _leave(reason: str) -> None:
    print(f"This worker exits: {reason}.", file=sys.stderr, flush=True)
    os._exit(1)


def _read(path: UPath) -> dict[str, Any]:
    try:
        with reporting_outages(path.parent):
            return json.loads(path.fs.cat_file(path.path))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def _version(path: UPath) -> str | None:
    """None if there is no file. Ask before reading: then a change in between fails the write."""
    try:
        if is_local(path):
            return _UNVERSIONED if path.exists() else None
        field = "ETag" if is_s3(path) else "generation"
        return str(path.fs.info(path.path).get(field, _UNVERSIONED))
    except FileNotFoundError:
        return None


def _write(path: UPath, content: bytes, version: str | None) -> bool:
    """Returns False, and writes nothing, if the file is no longer at this version."""
    try:
        if version is None:
            write_new(path, content)
        elif version == _UNVERSIONED:
            write_whole(path, content)
        elif is_s3(path):
            from pnpscale.system.s3 import replace

            return replace(path, content, version)
        else:
            path.fs.pipe_file(path.path, content, if_generation_match=int(version))
    except OSError as error:
        if isinstance(error, FileExistsError) or type(error).__name__ == "GenerationMismatchError":  # gcsfs's
            return False
        raise
    return True


def _process_table() -> str:
    """The same for two processes only if a process id means the same to both."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


def _is_running(pid: int, since: float) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < since + 2  # ids recur
    except psutil.NoSuchProcess:
        return False
