"""The one rule for outputs. A command replaces only what it wrote itself, entirely, and never its input."""

import json
import secrets
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

from upath import UPath

from pnpscale.system.errors import UserError
from pnpscale.system.lease import Lease
from pnpscale.system.storage import (
    CONNECTIONS,
    is_local,
    locate,
    make_folder,
    read_chunks,
    real_path,
    remove,
    write_json,
)
from pnpscale.system.workers import Workers

_LEFT_BY_FILE_BROWSERS = (".DS_Store", "Thumbs.db")

Ledger = dict[str, list[int]]  # by a file's path below `out`, the checksums that it was written with


@contextmanager
def claimed(out: UPath, name: str, replaced: Iterable[UPath], inputs: Iterable[str]) -> Iterator[Lease]:
    """Keep other commands that write `name` away from `out`, and refuse to replace one of the `inputs`."""
    if out.is_file():
        raise UserError(f"{out} is a file. Give a folder as out.")
    places = tuple(map(real_path, replaced))
    for location in inputs:
        if real_path(locate(location)).startswith(places):
            raise UserError(f"{location} is an input, and would be overwritten. Choose another out.")
    with Lease(out, name=f".{name}.lease") as lease:
        yield lease


@contextmanager
def replacing(
    out: UPath, names: Sequence[str], inputs: Sequence[str], workers: Workers | None = None
) -> Iterator[UPath]:
    """Yields a folder to write `names` in, also for the `workers`. They reach `out` only if all went well.

    The first name is a file. It is there only while all the others are complete and belong to it.
    """
    first, ledger = names[0], out / f".{names[0]}.written"
    with claimed(out, first, [out / name for name in written_names(out, names)], inputs) as lease:
        _refuse_others_files(out, names, ledger)
        with (
            _staging(out, first, workers) as scratch,
            workers.started(out / f".{first}.work", inputs) if workers else nullcontext(),
        ):
            make_folder(staged := scratch / "new")
            yield staged
            new, old = _checksums(staged, _files(staged, names)), _refuse_others_files(out, names, ledger)
            lease.renew()
            # Until the last line, a rerun after a kill must find both kinds of file its own.
            earlier_names = written_names(out, names)
            write_json(ledger, {name: old.get(name, []) + new.get(name, []) for name in old | new})
            _swap(staged, out, earlier_names)
            write_json(ledger, new)
        remove(out / f".{first}.work")


@contextmanager
def _staging(out: UPath, first: str, workers: Workers | None) -> Iterator[UPath]:
    """One process fills a local folder faster than a store."""
    for abandoned in [path for path in out.iterdir() if path.name.startswith(f".{first}.staged-")]:
        remove(abandoned)
    with tempfile.TemporaryDirectory() as local:
        folder = out / f".{first}.staged-{secrets.token_hex(8)}" if workers or is_local(out) else UPath(local)
        try:
            yield folder
        finally:
            remove(folder)


def written_names(out: UPath, names: Sequence[str]) -> list[str]:
    """`names`, and what else the same command has written in `out` before."""
    earlier = (name.partition("/")[0] for name in _read(out / f".{names[0]}.written"))
    return list(dict.fromkeys([*names, *earlier]))


def _refuse_others_files(out: UPath, names: Sequence[str], ledger: UPath) -> Ledger:
    """Returns the files that are there."""
    written, present = _read(ledger), _files(out, written_names(out, names))
    if others := [name for name in present if name not in written]:
        raise UserError(
            f"{out / others[0]} would be overwritten, and this command did not write it. "
            "Move it, or choose another out."
        )
    checksums = _checksums(out, present)
    if changed := [name for name in present if checksums[name][0] not in written[name]]:
        raise UserError(
            f"{out / changed[0]} has been edited, and would be overwritten. Move it, or choose another out."
        )
    return checksums


def _swap(staged: UPath, out: UPath, names: list[str]) -> None:
    for name in names if len(names) > 1 else ():  # one file alone is replaced in one step
        if is_local(out) and (out / name).exists():
            (out / name).replace(staged.with_name(secrets.token_hex(8)))
        else:
            remove(out / name)
    for name in reversed(names):
        if is_local(out) and (staged / name).exists():
            (staged / name).replace(out / name)
        elif files := _files(staged, [name]):
            copy = out.fs.put if is_local(staged) else out.fs.copy
            copy([(staged / file).path for file in files], [(out / file).path for file in files])


def _files(folder: UPath, names: Iterable[str]) -> list[str]:
    found = (path for name in names for path in folder.fs.find((folder / name).path))
    start = len(folder.path.rstrip("/")) + 1
    return [path[start:] for path in found if not path.endswith((*_LEFT_BY_FILE_BROWSERS, "/"))]


def _checksums(folder: UPath, names: list[str]) -> Ledger:
    def checksum(name: str) -> list[int]:
        crc32 = 0
        for chunk in read_chunks(folder / name):
            crc32 = zlib.crc32(chunk, crc32)
        return [crc32]

    with ThreadPoolExecutor(1 if is_local(folder) else CONNECTIONS) as threads:
        return dict(zip(names, threads.map(checksum, names), strict=True))


def _read(ledger: UPath) -> Ledger:
    try:
        return json.loads(ledger.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
