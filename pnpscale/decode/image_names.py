"""The image that a table's cell names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePosixPath

from upath import UPath

from pnpscale.decode.cells import is_missing
from pnpscale.decode.files import SourceFile, fold, is_image, list_files, scratch_folder, without_suffix
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError


class ImageNames[Named]:
    """Finds images by an id as tables give it: any tail of the path, with or without the suffix."""

    def __init__(self, items: Mapping[str, Named]) -> None:
        self._tails: dict[str, list[Named]] = defaultdict(list)
        self._whole: dict[str, list[Named]] = defaultdict(list)
        paths = list(map(_parts, items))
        root = len(posixpath.commonprefix([path[:-1] for path in paths]))
        for item, path in zip(items.values(), paths, strict=True):
            self._whole["/".join(path[root:])].append(item)
            tails = {"/".join(path[at:]) for at in range(len(path))} | {_as_number(path[-1])}
            for tail in tails:
                self._tails[tail].append(item)

    def find(self, text: str) -> list[Named]:
        path = _parts(text)
        found = self._tails.get("/".join(path)) or self._tails.get(_as_number(text))
        # A path from the computer where the table was made is longer than ours.
        longer = (self._whole.get("/".join(path[at:])) for at in range(1, len(path)))
        return found or next(filter(None, longer), [])


def _parts(text: str) -> list[str]:
    return [
        part for part in without_suffix(fold(text)).replace("\\", "/").split("/") if part not in (".", "")
    ]


def _as_number(text: str) -> str:
    """A spreadsheet turns the id 007 into 7 or 7.0."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", text)
    return f"#{number[1]}" if number else text


class ImageFinder:
    """The image that a cell names: by its path from the table's folder, or else as label tables name them."""

    def __init__(self, table: SourceFile, source: list[SourceFile]) -> None:
        """If the table is the whole `source`, its folder is searched."""
        self._table, self._source = table, source

    def find(self, cell: str) -> tuple[SourceFile | None, str]:
        """The image, if the cell names one, and what is wrong with the cell, if anything."""
        if is_missing(cell):
            return None, ""
        embedded = cell.startswith(f"{scratch_folder()}/")
        if (self._table.member is None or embedded) and "://" not in cell and "\0" not in cell:
            path = UPath(cell) if embedded else self._table.path.parent / cell.replace("\\", "/")
            if len(PurePosixPath(cell).name) < 256 and path.is_file():
                return SourceFile.at(path, cell), ""
        beside_table = posixpath.join(posixpath.dirname(self._table.name), cell)
        try:
            found = self._names.find(beside_table) or self._names.find(cell)
        except UserError as error:  # the folder cannot be listed
            return None, str(error)
        if not found:
            return None, f"there is no image '{cell}'"
        if len(found) > 1:
            return None, f"'{cell}' could be any of {short_list(item.name for item in found)}"
        return found[0], ""

    @cached_property
    def _names(self) -> ImageNames[SourceFile]:
        files = list_files(str(self._table.path.parent)) if self._source == [self._table] else self._source
        return ImageNames({file.name: file for file in files if is_image(file)})
