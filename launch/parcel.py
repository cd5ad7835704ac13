"""What goes along with a job: pnpscale's code, and the local inputs that the command names."""

import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from pnpscale.config.paths import INPUTS
from pnpscale.config.schema import flat

CHECKOUT = Path(__file__).resolve().parents[1]
CODE = {"pnpscale": (".py", ".html", ".css"), "configs": (".yaml",)}
KEYS = (*INPUTS, "labels", "config", "--config-dir")
LIMIT = 100 * 2**20  # of a request to Ray's job server

Parcel = dict[Path, Path]  # each file's place in the job's directory, and where it is here


def gather(arguments: list[str]) -> Parcel:
    """Announces each input. Exits if one cannot go along."""
    parcel = {
        file.relative_to(CHECKOUT): file
        for folder, suffixes in CODE.items()
        for file in _files(CHECKOUT / folder)
        if file.suffix in suffixes
    }
    room = LIMIT - sum(map(_zipped, parcel, parcel.values()))
    for key, path in dict.fromkeys(_named(arguments)):
        if path.expanduser().is_absolute():
            print(f"Not sending {key}={path}: an absolute path is one on the cluster.")
            continue
        if ".." in path.parts:
            sys.exit(f"error: {key}={path} is outside this folder. Submit from one that holds it.")
        count = size = 0
        for file in _files(path):
            if key == "--config-dir" and file.suffix != ".yaml":
                continue
            count, size = count + 1, size + file.stat().st_size
            if file not in parcel:
                parcel[file], room = file, room - _zipped(file, file)
            if room < 0:
                sys.exit(
                    f"error: with {key}={path} the job is larger than the {LIMIT >> 20} MiB that Ray takes. "
                    "Copy that to the cluster's bucket, and give its URL. Nothing was sent."
                )
        print(f"Sending {key}={path}: {count:,} file{'s' * (count != 1)}, {size / 2**20:.1f} MiB.")
    return parcel


def _named(arguments: list[str]) -> Iterator[tuple[str, Path]]:
    """The inputs that exist here. The job looks for the others in the cluster's storage."""
    given: dict[str, object] = {}
    for before, argument in zip(["", *arguments], arguments, strict=False):
        key, _, value = argument.lstrip("+").partition("=")
        if before in ("--config-dir", "-cd"):
            key, value = "--config-dir", argument
        given[key] = value
    for file in _existing(given.get("config")):
        try:
            given = flat(yaml.safe_load(file.expanduser().read_bytes())) | given
        except (OSError, yaml.YAMLError) as error:
            sys.exit(f"error: config={file} cannot be read: {error}")
    return ((key, path) for key in KEYS for path in _existing(given.get(key)))


def _existing(value: object) -> list[Path]:
    """A value is one path, a list of them, or a sweep."""
    if isinstance(value, list):
        return [path for item in value for path in _existing(item)]
    text = "" if value is None else str(value).strip().strip("'\"")
    if not text or "://" in text:
        return []
    if Path(text).expanduser().exists():
        return [Path(text)]
    parts = text.strip("[]").split(",")
    return _existing(parts) if parts != [text] else []


def _files(path: Path) -> Iterator[Path]:
    """Not the hidden ones, such as .env and .git. A link to a folder is followed once."""
    if path.is_file():
        yield path
    seen = set()
    for folder, folders, names in path.walk(follow_symlinks=True):
        seen.add(folder.resolve())
        folders[:] = [
            name for name in sorted(folders) if name[0] != "." and (folder / name).resolve() not in seen
        ]
        yield from (folder / name for name in names if name[0] != "." and (folder / name).is_file())


def _zipped(place: Path, file: Path) -> int:
    """Ray does not compress, and a ZIP file has two headers for each member."""
    return file.stat().st_size + 2 * (50 + len(bytes(place)))
