"""A sheet's rows as the model takes them, for `pack` and `predict` alike."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import PurePosixPath

from pnpscale.data.delimited import MISSING
from pnpscale.data.encoding import Cells
from pnpscale.data.files import SourceFile, fold, is_image, list_files
from pnpscale.data.items import Item, some
from pnpscale.data.labels import label_key
from pnpscale.data.numbers import Numbers
from pnpscale.data.sheets import Sheet
from pnpscale.data.tables import ImageNames
from pnpscale.errors import UserError


def read_cells(
    sheet: Sheet, kinds: Mapping[str, str], decimal: str | None, usual: str | None = None
) -> Iterator[tuple[Cells, str]]:
    """Each row's fields and texts, and what is wrong with it, if anything. `kinds` is by column."""
    if missing := [name for name in kinds if name not in sheet.columns]:
        raise UserError(
            f"{sheet.name} lacks the column {some(missing, 30)}. It has: {some(sheet.columns, 30)}."
        )
    numeric = (cell for name, kind in kinds.items() if kind == "number" for cell in set(sheet.columns[name]))
    numbers = Numbers(sheet.name, numeric, sheet.separator, decimal, usual)
    readers: dict[str, Callable[[str], float | str | None]] = {
        "number": lru_cache(2**16)(lambda cell: "" if is_no_number(cell) else numbers.value(cell)),
        "category": lru_cache(2**16)(
            lambda cell: "" if is_missing(cell) else " ".join(label_key(cell).split())
        ),
        "text": str,
    }
    columns = [(name, sheet.columns[name], readers[kind]) for name, kind in kinds.items() if kind != "image"]
    for row in range(len(sheet)):
        cells, fault = {}, sheet.faults.get(row, "")
        for name, column, read in columns:
            if (value := read(column[row])) is None:
                fault = fault or f"'{column[row]}' in the column '{name}' is not a number"
            elif value != "":
                cells[name] = value
        yield cells, fault


def is_missing(cell: str) -> bool:
    return len(cell) < 5 and fold(cell) in MISSING


def is_no_number(cell: str) -> bool:
    """These words could be categories, but among numbers they mean a missing one."""
    return is_missing(cell) or cell.lower() in ("none", "missing", "unknown", ".")


class ImageFinder:
    """The image that a cell names: by its path from the table's folder, or else as label tables name them."""

    def __init__(self, table: SourceFile, source: list[SourceFile]) -> None:
        """If the table is the whole `source`, its folder is searched."""
        self._table, self._source = table, source

    def find(self, cell: str) -> tuple[SourceFile | None, str]:
        """The image, if the cell names one, and what is wrong with the cell, if anything."""
        if is_missing(cell):
            return None, ""
        if self._table.member is None and "://" not in cell and "\0" not in cell:
            path = self._table.path.parent / cell.replace("\\", "/")
            if len(PurePosixPath(cell).name) < 256 and path.is_file():
                return SourceFile(cell, path, path.stat().st_size), ""
        beside_table = posixpath.join(posixpath.dirname(self._table.name), cell)
        try:
            found = self._names.find(beside_table) or self._names.find(cell)
        except UserError as error:  # the folder cannot be listed
            return None, str(error)
        if not found:
            return None, f"there is no image '{cell}'"
        if len(found) > 1:
            return None, f"'{cell}' could be any of {some(item.name for item in found)}"
        assert isinstance(found[0].image, SourceFile)
        return found[0].image, ""

    @cached_property
    def _names(self) -> ImageNames:
        files = list_files(str(self._table.path.parent)) if self._source == [self._table] else self._source
        return ImageNames([Item(file.name, file) for file in files if is_image(file)])
