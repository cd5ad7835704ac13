"""The files of a folder, a zip or a URL, as one sorted list."""

import io
import os
import re
import tempfile
import unicodedata
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO

from upath import UPath

from pnpscale.system.errors import UserError
from pnpscale.system.storage import is_local, locate, read_bytes, read_chunks, real_path, reporting_outages

MAX_FILE_BYTES = 300 * 2**20  # of an image
# The last two are listed so that they are refused by name, and not passed over.
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm"),
    *(".pnm", ".pbm", ".jp2", ".avif"),
    *(".dcm", ".dicom", ".ima", *VOLUME_SUFFIXES),
)
_LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "dicomdir", "@eadir", "$recycle.bin"}


@dataclass(frozen=True, slots=True)
class SourceFile:
    name: str  # relative to the input root
    location: UPath | str  # the file itself, or the archive that holds it. Text takes far less memory.
    size: int
    member: str | None = None  # its name in a zip
    offset: int | None = None  # its place in a tar
    version: object = field(default=None, compare=False)  # changes with the content

    @classmethod
    def at(cls, path: UPath, name: str) -> "SourceFile":
        return cls(name, path, (status := path.stat()).st_size, version=status.st_mtime)

    @property
    def path(self) -> UPath:
        return UPath(self.location) if isinstance(self.location, str) else self.location

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """For a file that is not to be held in memory."""
        in_zip = self.member and _open_zip(self.path, self.path.stat().st_mtime).open(self.member)
        with in_zip or self.path.open("rb") as file:
            yield file

    def read(self, limit: int | None = None) -> bytes:
        """The content, or its first `limit` bytes."""
        if limit is None and self.size > MAX_FILE_BYTES:
            raise UserError(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        try:
            if self.member is not None:
                with _open_zip(self.path, self.path.stat().st_mtime).open(self.member) as file:
                    return file.read(limit or -1)
            start = self.offset or 0
            return read_bytes(self.location, start, start + min(self.size, limit or self.size))
        except (
            FileNotFoundError,
            PermissionError,
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,
        ) as error:
            raise UserError(f"the file cannot be read: {error}") from None


@dataclass(frozen=True, slots=True)
class HeldFile(SourceFile):
    """With its content, for a machine that cannot reach it."""

    content: bytes = b""

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        yield io.BytesIO(self.content)

    def read(self, limit: int | None = None) -> bytes:
        return self.content[:limit]


def list_files(source: str, with_litter: bool = False) -> list[SourceFile]:
    root = locate(source)
    with reporting_outages(root):
        if not root.exists():
            raise UserError(f"{root} does not exist.")
    if root.is_dir():
        local = is_local(root)
        files = list(_walk_local(Path(root.path), "", (), with_litter) if local else _walk_remote(root))
    elif root.suffix.lower() == ".zip":
        files = _list_zip(root)
    else:
        return [SourceFile.at(root, root.name)]
    kept = (file for file in files if with_litter or not is_litter(file.name))
    return sorted(kept, key=lambda file: file.name)


def outside(files: list[SourceFile], places: list[UPath]) -> list[SourceFile]:
    """Without those that lie in one of the places, under whatever name."""
    inside = tuple(real_path(place) for place in places if place.exists())
    return [file for file in files if not (inside and real_path(file.path).startswith(inside))]


def list_images(source: str) -> list[SourceFile]:
    images = [file for file in list_files(source) if is_image(file)]
    if not images:
        raise UserError(f"{source} holds no PNG, JPEG, TIFF, BMP or DICOM images.")
    return images


def is_image(file: SourceFile) -> bool:
    if file.name.lower().endswith(IMAGE_SUFFIXES):
        return True
    # Scanners export DICOM under a bare number or a dotted UID.
    return not any(map(str.isalpha, PurePosixPath(file.name).suffix)) and is_dicom(file.read(132))


def is_dicom(content: bytes) -> bool:
    """Older files have no preamble, and begin with a tag of group 8."""
    return content[128:132] == b"DICM" or bool(
        re.match(rb"\x08\0[\0-\x16]\0|\0\x08\0[\0-\x16][A-Z]{2}", content)
    )


def without_suffix(name: str) -> str:
    """Only an image's suffix goes: `TB.8` is a whole id."""
    name = name[:-3] if name.lower().endswith(".nii.gz") else name
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def fold(text: str) -> str:
    """The form in which names are compared. macOS stores accents decomposed, and spreadsheets do not."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def is_litter(name: str) -> bool:
    return any(part.startswith((".", "~$")) or part.lower() in _LITTER for part in name.split("/"))


def _walk_local(
    folder: Path, prefix: str, ancestors: tuple[Path, ...], with_litter: bool
) -> Iterator[SourceFile]:
    """Follows links, as data sets are often assembled from them, but not in a circle."""
    if (real := folder.resolve()) in ancestors:
        return
    for entry in os.scandir(folder):
        # A name that is not UTF-8 could not be written to any report.
        name = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
        if entry.is_symlink() and not Path(entry.path).exists():  # it leads nowhere, or to itself
            yield SourceFile(name, entry.path, 0)
        elif not entry.is_dir():
            status = entry.stat()
            yield SourceFile(name, entry.path, status.st_size * entry.is_file(), version=status.st_mtime)
        elif with_litter or not is_litter(entry.name):
            yield from _walk_local(Path(entry.path), name + "/", (*ancestors, real), with_litter)


def _walk_remote(root: UPath) -> Iterator[SourceFile]:
    for path, details in root.fs.find(root.path, detail=True).items():
        name = path.removeprefix(root.path.rstrip("/") + "/")
        if name and not name.endswith("/"):
            version = details.get("ETag") or details.get("generation") or details.get("mtime")
            yield SourceFile(name, f"{root.protocol}://{path}", details["size"], version=version)


def _list_zip(path: UPath) -> list[SourceFile]:
    local = path if is_local(path) else UPath(_download(path))
    try:
        members = _open_zip(local, local.stat().st_mtime).infolist()
    except zipfile.BadZipFile:
        raise UserError(f"{path} is not a zip file, or was cut short. Fetch it again.") from None
    return [
        SourceFile(_member_name(member), local, member.file_size, member.filename, version=member.CRC)
        for member in members
        if not member.filename.endswith(("/", "\\"))
    ]


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    with suppress(UnicodeError):  # macOS writes UTF-8 names without the flag that tells zipfile so
        name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/")).as_posix()


@lru_cache(maxsize=4)
def _open_zip(path: UPath, modified: float) -> zipfile.ZipFile:
    """Opened once per process and version of the file: reading the directory is the slow part."""
    return zipfile.ZipFile(path.path)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def scratch_folder() -> Path:
    """It is deleted when the process ends."""
    return Path(_scratch().name)


def scratch_file(suffix: str) -> Path:
    return scratch_folder() / (uuid.uuid4().hex + suffix)


def _download(path: UPath) -> Path:
    """Members are read in any order by many processes, which a remote file would make very slow."""
    with (copy := scratch_file(".zip")).open("wb") as file:
        file.writelines(read_chunks(path))
    return copy
