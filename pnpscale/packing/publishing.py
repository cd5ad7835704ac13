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

from pnpscale.data.dataset import SPLITS, Dataset, Shard
from pnpscale.data.writer import shard_name
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.storage import is_local, make_folder, remove
from pnpscale.system.workers import overlapped

_STAGING = ".pack-"
_OURS = re.compile(rf"({'|'.join(SPLITS)})(-\d{{6}}\.tar|\.(index|keys)\.npy)")


def earlier_pack(out: UPath) -> Dataset | None:
    """Refuses a folder that holds anything else."""
    names = [path.name for path in out.iterdir() if not path.name.startswith(".")] if out.exists() else []
    if names and _current(out) is None:
        raise UserError(f"out={out} is not a pack and holds {short_list(names)}. Name a new or empty folder.")
    return _current(out)


@contextmanager
def staging(out: UPath, resumes: bool) -> Iterator[UPath]:
    """If it `resumes`, it takes the folder that an unfinished command has left, and leaves its own."""

    def is_in_use(folder: UPath) -> bool:
        return bool((current := _current(out)) and current.folder == folder.name)

    left = (path for path in out.iterdir() if path.name.startswith(_STAGING) and not is_in_use(path))
    folder = (resumes and next(left, None)) or out / f"{_STAGING}{secrets.token_hex(4)}"
    make_folder(folder)
    try:
        yield folder
    finally:
        if not (resumes or is_in_use(folder)):
            remove(folder)


def publish(staged: Dataset, out: UPath) -> Dataset:
    dataclasses.replace(staged, root=out, folder=staged.root.name).commit()
    names = {
        path.name: path.name for path in staged.root.iterdir() if path.suffix in (".npy", ".csv", ".html")
    }
    published = dataclasses.replace(staged, root=out, splits=dict(staged.splits))
    for name, split in () if staged.foreign else staged.splits.items():
        shards = [Shard(shard_name(name, at), shard.bytes) for at, shard in enumerate(split.shards)]
        names |= {new.name: old.name for new, old in zip(shards, split.shards, strict=True)}
        published.splits[name] = dataclasses.replace(split, shards=shards)
    for path in list(out.iterdir()):
        if path.name in names or _OURS.fullmatch(path.name):
            path.unlink()
    list(overlapped(lambda name: _duplicate(staged.root / names[name], out / name), names, not is_local(out)))
    published.commit()
    for path in list(out.iterdir()):
        if path.name.startswith(_STAGING):  # ours, and any that a killed run left
            remove(path)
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
