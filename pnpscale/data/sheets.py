"""A CSV, TSV or Parquet file whose rows are the cases, as columns of text."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pnpscale.data.delimited import SPREADSHEETS, column_key, cut, text_of, unreadable
from pnpscale.data.files import MAX_FILE_BYTES, SourceFile
from pnpscale.data.items import some
from pnpscale.errors import UserError

SHEET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", *SPREADSHEETS)
_NOT_CASES = re.compile(r"\.txt$|submission|predictions\.csv$")
MOST_CELLS = 50_000_000
_PROBED_CHARACTERS, _TITLE_ROWS = 2**18, 30


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[str, Sequence[str]]  # by `column_key`
    separator: str = ""  # none where numbers were stored as numbers
    faults: dict[int, str] = field(default_factory=dict)  # by row

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def source(self, row: int) -> str:
        """Rows count from 1, without titles, the header and empty ones."""
        return f"{self.name}:{row + 1}"


def sheets_among(files: list[SourceFile]) -> list[SourceFile]:
    """In a folder, without notes, a contest's blank form and earlier predictions."""
    sheets = [file for file in files if file.name.lower().endswith(SHEET_SUFFIXES)]
    return [file for file in sheets if len(files) == 1 or not _NOT_CASES.search(file.name.lower())]


def read_sheet(file: SourceFile, expected: Collection[str]) -> Sheet:
    """`expected` are names that the header may hold, which tell it from a title."""
    if file.size > MAX_FILE_BYTES:
        raise UserError(f"{file.name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    sheet = _parquet(file) if file.name.lower().endswith((".parquet", ".pq")) else _delimited(file, expected)
    if not len(sheet):
        raise UserError(f"{file.name} has no rows below its header.")
    return sheet


def sheet_of(name: str, columns: Mapping[Any, Iterable[Any]]) -> Sheet:
    """From Python values."""
    keys = _keys(name, list(map(str, columns)))
    return Sheet(
        name, {key: list(map(_as_text, cells)) for key, cells in zip(keys, columns.values(), strict=True)}
    )


def _as_text(value: Any) -> str:
    missing = (
        value is None or (isinstance(value, float) and math.isnan(value)) or str(value) in ("<NA>", "NaT")
    )
    return "" if missing else str(value).strip()


def _parquet(file: SourceFile) -> Sheet:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(io.BytesIO(file.read()))
        _check_size(file.name, table.metadata.num_rows * table.metadata.num_columns)
        return sheet_of(file.name, table.read().to_pydict())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file.name} cannot be read as Parquet: {error}") from None


def _delimited(file: SourceFile, expected: Collection[str]) -> Sheet:
    text = text_of(file)
    separator = max("\t;,|", key=lambda each: _fit(cut(text[:_PROBED_CHARACTERS], each), expected))
    _check_size(file.name, text.count(separator))
    try:
        rows = _tabbed(text) if separator == "\t" else cut(text, separator, strict=True)
    except csv.Error as error:
        raise unreadable(file.name, error) from None
    if not rows:
        raise UserError(f"{file.name} is empty.")
    at = _header(rows, expected)
    header, body = _trimmed(rows[at]), [row for row in rows[at + 1 :] if row != rows[at]]
    columns = itertools.zip_longest(*body, fillvalue="")
    padded = itertools.chain(columns, itertools.repeat([""] * len(body)))
    faults = {
        number: f"it has more cells than the header's {len(header)}. Is a '{separator}' outside quotes?"
        for number, row in enumerate(body)
        if any(row[len(header) :])
    }
    return Sheet(file.name, dict(zip(_keys(file.name, header), padded, strict=False)), separator, faults)


def _tabbed(text: str) -> list[list[str]]:
    """Many programs quote nothing in TSV, and then a text that begins with a quote would swallow rows."""
    literal = cut(text, "\t", quoted=False)
    try:
        quoted = cut(text, "\t", strict=True)
    except csv.Error:
        return literal
    whole_rows = (
        {len(row) for row in literal[-len(quoted) :]} == {len(quoted[-1])} != {1} if quoted else False
    )
    return literal if whole_rows and len(literal) > len(quoted) else quoted


def _fit(rows: list[list[str]], expected: Collection[str]) -> tuple[int, bool, int]:
    """Of a separator: the expected names that it finds, whether the rows match the header, and its width."""
    if not rows:
        return 0, False, 0
    at = _header(rows, expected)
    width = len(_trimmed(rows[at]))
    matching = sum(not any(row[width:]) for row in rows[at:]) > 0.9 * len(rows[at:])
    return _found(rows[at], expected), matching, width


def _header(rows: list[list[str]], expected: Collection[str]) -> int:
    top = rows[:_TITLE_ROWS]
    usual = Counter(len(_trimmed(row)) for row in rows[:200]).most_common(1)[0][0]
    return max(
        range(len(top)), key=lambda at: (_found(top[at], expected), 2 * sum(map(bool, top[at])) > usual)
    )


def _found(row: list[str], expected: Collection[str]) -> int:
    return len({column_key(cell) for cell in row}.intersection(expected))


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(place for place, cell in enumerate(row) if cell) + 1]


def _keys(name: str, header: list[str]) -> list[str]:
    keys = [column_key(cell) or f"unnamed_{place + 1}" for place, cell in enumerate(header)]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise UserError(
            f"{name} has several columns named {some(repeated)}. Rename them, or add a header row."
        )
    return keys


def _check_size(name: str, cells: int) -> None:
    if cells > MOST_CELLS:
        raise UserError(f"{name} has more than the limit of {MOST_CELLS:,} cells.")
