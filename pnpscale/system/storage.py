"""Local paths and fsspec URLs behind one path type."""

import csv
import io
import itertools
import json
import os
import sys
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from upath import UPath
from upath.implementations.cloud import CloudPath

from pnpscale.system.errors import Damaged, Unreachable, UserError

CONNECTIONS = 10  # botocore's pool
Location = str | os.PathLike[str] | UPath


def locate(location: Location) -> UPath:
    """An absolute path, so that it means the same in every process."""
    try:
        path = UPath(location)
        path.fs  # noqa: B018 - raises if the protocol's package is missing
    except (ValueError, ImportError) as error:
        raise UserError(f"{location} cannot be opened: {error}") from None
    if is_local(path):
        return path.expanduser().absolute()
    # Other processes write where we read, and s3fs would keep showing an old listing.
    path = UPath(path, use_listings_cache=False)
    if is_s3(path):
        from pnpscale.system.s3 import watch

        with reporting_outages(path):
            watch(path.fs)
    return path


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def is_s3(path: UPath) -> bool:
    return path.protocol in ("s3", "s3a")


def make_folder(path: UPath) -> None:
    """Object stores have no folders, and asking for one would create a mistyped bucket."""
    if not isinstance(path, CloudPath):
        path.mkdir(parents=True, exist_ok=True)


def real_path(path: UPath) -> str:
    """The same for all names of one place, with a slash at its end."""
    return (os.path.realpath(path.path) if is_local(path) else str(path)).rstrip("/") + "/"


@contextmanager
def reporting_outages(path: UPath | str) -> Iterator[None]:
    """Tell of an unreachable store or missing credentials, which its clients do not raise as OSError."""
    try:
        yield
    except Exception as error:
        botocore = sys.modules.get("botocore.exceptions")  # slow to import, and not needed for local paths
        from_gcsfs = type(error).__module__ == "gcsfs.retry"
        if from_gcsfs or (botocore and isinstance(error, botocore.BotoCoreError)):
            raise Unreachable(f"{path} cannot be reached: {error}") from None
        raise


def read_bytes(path: UPath | str, start: int, end: int) -> bytes:
    """The bytes from `start` to `end`, or to the end of the file."""
    if start >= end:
        return b""
    if isinstance(path, str) and "://" in path:
        path = UPath(path)
    if isinstance(path, str) or is_local(path):  # fsspec is slow to open a file
        with open(path if isinstance(path, str) else path.path, "rb") as file:  # noqa: PTH123
            return file.read(end - file.seek(start))
    if not is_s3(path):
        return path.fs.cat_file(path.path, start=start, end=end)
    from pnpscale.system.s3 import read_range

    with reporting_outages(path):
        return read_range(path, start, end)


def read_chunks(path: UPath) -> Iterator[bytes]:
    size = path.stat().st_size
    for start in range(0, size, 2**24):
        yield read_bytes(path, start, min(start + 2**24, size))


def write_whole(path: UPath, content: bytes, shared: bool = False) -> None:
    """Readers see the old file or the new one, never a part. Object stores do that by themselves.

    Other runs may be writing a `shared` one too. Any other replaces what a killed writer has left.
    """
    make_folder(path.parent)
    if not is_local(path):
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}{uuid.uuid4().hex if shared else ''}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # a full disk gets the space back


def write_new(path: UPath, content: bytes) -> None:
    """Of all who try this at once, one succeeds. The others get FileExistsError."""
    make_folder(path.parent)
    if is_local(path):  # where fsspec would look first, and then write
        with path.open("xb") as file:
            file.write(content)
    else:
        path.fs.pipe_file(path.path, content, mode="create")


def write_json(path: UPath, content: Any, shared: bool = False) -> None:
    write_whole(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n", shared)


def write_csv(path: UPath, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    _write_rows(text := io.StringIO(), header, rows)
    write_whole(path, text.getvalue().encode())


def stream_csv(path: UPath, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """For a table of any size, in a folder that nobody reads yet."""
    with path.open("w", encoding="utf-8", newline="") as file:
        _write_rows(file, header, rows)


def _write_rows(file: IO[str], header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file).writerows(
        [csv_text(cell) if isinstance(cell, str) else cell for cell in row]
        for row in itertools.chain([header], rows)
    )


def remove(path: UPath) -> None:
    """A file or a folder, if it is there."""
    if path.exists():
        path.fs.rm(path.path, recursive=True)


def csv_text(text: str) -> str:
    """A cell that a spreadsheet shows as text and does not run as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def write_manifest(path: UPath, version: int, content: dict[str, Any]) -> None:
    """With a checksum, since one changed digit would leave valid JSON."""
    write_json(path, {"format": version, **content, "crc32": _checksum(content)})


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def read_manifest(path: UPath, what: str, newest_format: int) -> dict[str, Any]:
    """The JSON file whose presence marks a stored thing as complete, without its `format` key."""
    try:
        with reporting_outages(path):
            manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = int(manifest.pop("format"))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path.parent} is not {what}: it has no {path.name}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{path} is damaged, or does not describe {what}.") from None
    if version > newest_format:
        raise UserError(f"{path} has format {version}, which is newer than this release. Upgrade pnpscale.")
    if (version > 1 or "crc32" in manifest) and manifest.pop("crc32", None) != _checksum(manifest):
        raise Damaged(f"{path} is damaged or has been edited.")
    return manifest
