"""Local paths and fsspec URLs behind one path type."""

import json
import os
from collections.abc import Iterator
from typing import Any

from upath import UPath

from pnpscale.errors import UserError

Location = str | os.PathLike[str] | UPath


def locate(location: Location) -> UPath:
    """An absolute path, so that it means the same in every process."""
    path = UPath(location)
    if is_local(path):
        return path.expanduser().absolute()
    # Other processes write where we read, and s3fs would keep showing an old listing.
    return UPath(path, use_listings_cache=False)


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def read_bytes(path: UPath, start: int, end: int) -> bytes:
    return path.fs.cat_file(path.path, start=start, end=end)


def read_chunks(path: UPath) -> Iterator[bytes]:
    for start in range(0, path.stat().st_size, 2**24):
        yield read_bytes(path, start, start + 2**24)


def write_whole(path: UPath, content: bytes) -> None:
    """Readers see the old file or the new one, never a part. Object stores do that by themselves."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not is_local(path):
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: UPath, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_manifest(path: UPath, what: str, newest_format: int) -> dict[str, Any]:
    """The JSON file whose presence marks a stored thing as complete, without its `format` key."""
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = int(manifest.pop("format"))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path.parent} is not {what}: it has no {path.name}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, or does not describe {what}.") from None
    if version > newest_format:
        raise UserError(f"{path} has format {version}, which is newer than this release. Upgrade pnpscale.")
    return manifest
