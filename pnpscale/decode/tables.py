"""The one reader of tables: a CSV, TSV, Parquet or spreadsheet file to cells of text."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pnpscale.decode.files import SourceFile, fold, scratch_file
from pnpscale.decode.images import is_picture
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", *SPREADSHEETS)
_NOT_CASES = re.compile(r"\.txt$|submission|predictions\.csv$")
MOST_CELLS, MOST_BYTES = 50_000_000, 2**30
_PROBED_CHARACTERS, _TITLE_ROWS = 2**18, 30
csv.field_size_limit(2**30)


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, Sequence[str]]  # by `column_key`
    separator: str = ""  # none where numbers were stored as numbers
    faults: dict[int, str] = field(default_factory=dict)  # by row

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def source(self, row: int) -> str:
        """Rows count from 1, without titles, the header and empty ones."""
        return f"{self.name}:{row + 1}"


def tables_among(files: list[SourceFile]) -> list[SourceFile]:
    """In a folder, without notes, a contest's blank form and earlier predictions."""
    tables = [file for file in files if file.name.lower().endswith(TABLE_SUFFIXES)]
    return [file for file in tables if len(files) == 1 or not _NOT_CASES.search(file.name.lower())]


def column_key(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", fold(heading).lstrip("# "))


def read_rows(
    file: SourceFile, is_expected: Callable[[str], object], separators: str = "\t;,|"
) -> tuple[list[list[str]], str]:
    """The rows that are not empty, and their separator: the one that leaves the most expected cells."""
    if file.name.lower().endswith((".parquet", ".pq")):
        return _parquet(file), ""
    if file.name.lower().endswith(SPREADSHEETS):
        return _spreadsheet(file, is_expected), ""
    text = text_of(file)
    try:
        separator = max(
            separators, key=lambda each: _fit(_split(text[:_PROBED_CHARACTERS], each), is_expected)
        )
        _check_size(file.name, text.count(separator))
        return _tabbed(text) if separator == "\t" else _split(text, separator, strict=True), separator
    except csv.Error as error:
        raise UserError(f"{file.name} cannot be read as a table ({error}). Is a quote left open?") from None


def read_table(file: SourceFile, expected: Collection[str]) -> Table:
    """`expected` are names that the header may hold, which tell it from a title."""

    def is_expected(cell: str) -> bool:
        return column_key(cell) in expected

    rows, separator = read_rows(file, is_expected)
    if not rows:
        raise UserError(f"{file.name} is empty.")
    at = _header(rows, is_expected)
    header, body = _trimmed(rows[at]), [row for row in rows[at + 1 :] if row != rows[at]]
    if not body:
        raise UserError(f"{file.name} has no rows below its header.")
    padded = itertools.chain(itertools.zip_longest(*body, fillvalue=""), itertools.repeat([""] * len(body)))
    faults = {
        number: f"it has more cells than the header's {len(header)}. Is a '{separator}' outside quotes?"
        for number, row in enumerate(body)
        if any(row[len(header) :])
    }
    return Table(file.name, dict(zip(_keys(file.name, header), padded, strict=False)), separator, faults)


def table_of(name: str, columns: Mapping[Any, Iterable[Any]]) -> Table:
    """From Python values."""
    keys = _keys(name, list(map(str, columns)))
    return Table(
        name, {key: list(map(_as_text, cells)) for key, cells in zip(keys, columns.values(), strict=True)}
    )


def _as_text(value: Any) -> str:
    """An embedded file becomes the path of a temporary copy."""
    value = value["bytes"] or value.get("path") if isinstance(value, dict) and "bytes" in value else value
    if isinstance(value, bytes) and is_picture(value[:132]):
        (copy := scratch_file(".png")).write_bytes(value)  # images are recognised by their content
        return str(copy)
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    missing = (
        value is None or (isinstance(value, float) and math.isnan(value)) or str(value) in ("<NA>", "NaT")
    )
    return "" if missing else str(value).strip()


def text_of(file: SourceFile) -> str:
    try:
        text = _content(file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{file.name} holds NUL bytes, as UTF-16 and binary files do. Save it as CSV UTF-8.")
    return text


def _content(file: SourceFile) -> bytes:
    if file.size > MOST_BYTES:
        raise UserError(f"{file.name} is larger than the limit of {MOST_BYTES >> 20} MiB.")
    return file.read(file.size)


def _parquet(file: SourceFile) -> list[list[str]]:
    import pyarrow
    from pyarrow import parquet

    try:
        with file.opened() as content:
            table = parquet.ParquetFile(content, buffer_size=2**20)
            _check_size(file.name, table.metadata.num_rows * table.metadata.num_columns)
            at_once = max(2**24 * table.metadata.num_rows // file.size, 1)
            batches = (
                [column.to_pylist() for column in batch.columns] for batch in table.iter_batches(at_once)
            )
            return [
                table.schema_arrow.names,
                *(list(map(_as_text, row)) for batch in batches for row in zip(*batch, strict=True)),
            ]
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file.name} cannot be read as Parquet: {error}") from None


def _spreadsheet(file: SourceFile, is_expected: Callable[[str], object]) -> list[list[str]]:
    """The one sheet that holds most of what is expected."""
    from python_calamine import CalamineError, load_workbook

    sheets = {}
    try:
        book = load_workbook(io.BytesIO(_content(file)))
        for sheet in map(book.get_sheet_by_name, book.sheet_names):
            _check_size(file.name, sheet.height * sheet.width)
            rows = (
                [_as_text(cell).removesuffix(".0" * isinstance(cell, float)) for cell in row]
                for row in sheet.to_python()
            )
            sheets[sheet.name] = list(filter(any, rows))
    except CalamineError as error:
        raise UserError(f"{file.name} cannot be read as a spreadsheet: {error}") from None
    fits = {name: _fit(rows[:2000], is_expected)[0] for name, rows in sheets.items() if rows}
    if len(best := [name for name in fits if fits[name] == max(fits.values())]) > 1:
        raise UserError(
            f"The sheets {short_list(best)} of {file.name} could each be meant. Save one by itself."
        )
    return sheets[best[0]] if best else []


def _split(text: str, separator: str, strict: bool = False, quoted: bool = True) -> list[list[str]]:
    """The rows that are not empty."""
    rows = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    try:
        return [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise csv.Error(f"{error}, on line {rows.line_num}") from None


def _tabbed(text: str) -> list[list[str]]:
    """Many programs quote nothing in TSV, and then a text that begins with a quote would swallow rows."""
    literal = _split(text, "\t", quoted=False)
    try:
        quoted = _split(text, "\t", strict=True)
    except csv.Error:
        return literal
    whole_rows = (
        {len(row) for row in literal[-len(quoted) :]} == {len(quoted[-1])} != {1} if quoted else False
    )
    return literal if whole_rows and len(literal) > len(quoted) else quoted


def _fit(rows: list[list[str]], is_expected: Callable[[str], object]) -> tuple[int, bool, int]:
    """Of a separator: the expected cells that it finds, whether the rows match the header, and its width."""
    if not rows:
        return 0, False, 0
    at = _header(rows, is_expected)
    width = len(_trimmed(rows[at]))
    matching = sum(not any(row[width:]) for row in rows[at:]) > 0.9 * len(rows[at:])
    found = {cell for row in rows if len(row) > 1 for cell in row}
    return sum(bool(is_expected(cell)) for cell in found), matching, width


def _header(rows: list[list[str]], is_expected: Callable[[str], object]) -> int:
    usual = Counter(len(_trimmed(row)) for row in rows[:200]).most_common(1)[0][0]
    ranks = [
        (sum(bool(is_expected(cell)) for cell in set(row)), 2 * sum(map(bool, row)) > usual)
        for row in rows[:_TITLE_ROWS]
    ]
    return ranks.index(max(ranks))


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((place for place, cell in enumerate(row) if cell), default=0) + 1]


def _keys(name: str, header: list[str]) -> list[str]:
    keys = [column_key(cell) or f"unnamed_{place + 1}" for place, cell in enumerate(header)]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise UserError(
            f"{name} has several columns named {short_list(repeated)}. Rename them, or add a header row."
        )
    return keys


def _check_size(name: str, cells: int) -> None:
    if cells > MOST_CELLS:
        raise UserError(f"{name} has more than the limit of {MOST_CELLS:,} cells.")
