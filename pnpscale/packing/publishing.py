"""Replacing a pack so that `dataset.json` describes a complete one at every moment, on any store.

The new pack is written to a hidden folder in `out`. `dataset.json` then switches to that folder, the
files are linked or copied to the top, and `dataset.json` switches again.
"""

import dataclasses
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from upath import UPath

from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.storage import is_local, make_folder

_STAGING = ".pack-"
_OURS = re.compile(rf"({'|'.join(SPLITS)})(-\d{{6}}\.tar|\.(index|keys)\.npy)")


def earlier_pack(out: UPath) -> Dataset | None:
    """Refuses a folder that holds anything else."""
    names = [path.name for path in out.iterdir() if not path.name.startswith(".")] if out.exists() else []
    if names and _current(out) is None:
        raise UserError(f"out={out} is not a pack and holds {short_list(names)}. Name a new or empty folder.")
    return _current(out)


@contextmanager
def staging(out: UPath) -> Iterator[UPath]:
    folder = out / f"{_STAGING}{secrets.token_hex(4)}"
    make_folder(folder)
    try:
        yield folder
    finally:
        current = _current(out)
        if folder.exists() and not (current and current.folder == folder.name):
            folder.fs.rm(folder.path, recursive=True)


def publish(staged: Dataset, out: UPath) -> Dataset:
    dataclasses.replace(staged, root=out, folder=staged.root.name).commit()
    names = {path.name for path in staged.root.iterdir()}
    for path in list(out.iterdir()):
        if path.name in names or _OURS.fullmatch(path.name):
            path.unlink()
    for name in names:
        _duplicate(staged.root / name, out / name)
    published = dataclasses.replace(staged, root=out)
    published.commit()
    for path in list(out.iterdir()):
        if path.name.startswith(_STAGING):  # ours, and any that a killed run left
            path.fs.rm(path.path, recursive=True)
    return published


def _current(out: UPath) -> Dataset | None:
    try:
        return Dataset.open(out)
    except UserError:
        return None


def _duplicate(source: UPath, target: UPath) -> None:
    if is_local(source):
        with suppress(OSError):  # not every file system has hard links
            return os.link(source.path, target.path)
    source.fs.cp_file(source.path, target.path)
