"""The one reader of tables: a CSV, TSV, Parquet or spreadsheet file to cells of text."""

import csv
import io
import itertools
import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

from pnpscale.decode.files import SourceFile, fold, scratch_file
from pnpscale.decode.images import is_picture
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.spool import DiskList, Loaded

SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", *SPREADSHEETS)
_NOT_CASES = re.compile(r"\.txt$|submission|predictions\.csv$")
MOST_CELLS, MOST_BYTES = 50_000_000, 2**30
_PROBED_CHARACTERS, _TITLE_ROWS, _BLOCK_CELLS = 2**18, 30, 2**20
Rows = Iterator[list[str]]
csv.field_size_limit(2**30)


@dataclass(frozen=True)
class Table:
    name: str
    columns: Mapping[str, Sequence[str]]  # by `column_key`
    separator: str = ""  # none where numbers were stored as numbers
    faults: dict[int, str] = field(default_factory=dict)  # by row
    first_row: int = 0  # of its file, if it is one block of that

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def source(self, row: int) -> str:
        """Rows count from 1, without titles, the header and empty ones."""
        return f"{self.name}:{self.first_row + row + 1}"


def tables_among(files: list[SourceFile]) -> list[SourceFile]:
    """In a folder, without notes, a contest's blank form and earlier predictions."""
    tables = [file for file in files if file.name.lower().endswith(TABLE_SUFFIXES)]
    return [file for file in tables if len(files) == 1 or not _NOT_CASES.search(file.name.lower())]


def column_key(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", fold(heading).lstrip("# "))


def read_rows(
    file: SourceFile, is_expected: Callable[[str], object], separators: str = "\t;,|", whole: bool = True
) -> tuple[Rows, str]:
    """The rows that are not empty, and their separator: the one that leaves the most expected cells.

    The limits on size hold only for who takes it `whole`.
    """
    if file.name.lower().endswith((".parquet", ".pq")):
        return _parquet(file, whole), ""
    if file.name.lower().endswith(SPREADSHEETS):
        return iter(_spreadsheet(file, is_expected)), ""
    with _text(file) as text:
        start = text.read(_PROBED_CHARACTERS)
        separator = max(
            separators, key=lambda each: _fit(list(_split(io.StringIO(start, newline=""), each)), is_expected)
        )
    if "\0" in start:
        raise UserError(f"{file.name} holds NUL bytes, as UTF-16 and binary files do. Save it as CSV UTF-8.")
    if whole:
        _check_size(file.name, _content(file).count(separator.encode()))
    return _delimited(file, separator, separator != "\t" or _has_quoting(file)), separator


def read_blocks(file: SourceFile, expected: Collection[str]) -> Iterator[Table]:
    """Some rows at a time. `expected` are names that the header may hold, which tell it from a title."""

    def is_expected(cell: str) -> bool:
        return column_key(cell) in expected

    rows, separator = read_rows(file, is_expected, whole=False)
    if not (top := list(itertools.islice(rows, 200))):
        raise UserError(f"{file.name} is empty.")
    at = _header(top, is_expected)
    header = _trimmed(top[at])
    others = (row for row in itertools.chain(top[at + 1 :], rows) if row != top[at])
    keys, first = distinct_keys(file.name, header), 0
    while body := list(itertools.islice(others, _BLOCK_CELLS // len(header) + 1)):
        padded = itertools.chain(
            itertools.zip_longest(*body, fillvalue=""), itertools.repeat([""] * len(body))
        )
        faults = {
            number: f"it has more cells than the header's {len(header)}. Is a '{separator}' outside quotes?"
            for number, row in enumerate(body)
            if any(row[len(header) :])
        }
        yield Table(file.name, dict(zip(keys, padded, strict=False)), separator, faults, first)
        first += len(body)
    if not first:
        raise UserError(f"{file.name} has no rows below its header.")


def blocks_on_disk(file: SourceFile, expected: Collection[str]) -> list[Table]:
    """Decoded once, to be read again by the block or by the column."""
    disk = DiskList[Sequence[str]]()

    def stored(block: Table) -> Table:
        places = {name: disk.add(cells) for name, cells in block.columns.items()}
        return replace(block, columns=Loaded(places, lambda name: disk[places[name]]))

    return list(map(stored, read_blocks(file, expected)))


def table_of(name: str, columns: Mapping[Any, Iterable[Any]]) -> Table:
    """From Python values."""
    keys = distinct_keys(name, columns)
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
    _check_bytes(file)
    with _text(file) as text:
        return text.read()


@contextmanager
def _text(file: SourceFile) -> Iterator[IO[str]]:
    try:
        with file.opened() as content:
            yield io.TextIOWrapper(content, "utf-8-sig", newline="")
    except UnicodeDecodeError:
        raise UserError(f"{file.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise UserError(f"{file.name} cannot be read as a table ({error}). Is a quote left open?") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{file.name} cannot be read: {error}") from None


def _check_bytes(file: SourceFile) -> None:
    if file.size > MOST_BYTES:
        raise UserError(f"{file.name} is larger than the limit of {MOST_BYTES >> 20} MiB.")


def _content(file: SourceFile) -> bytes:
    _check_bytes(file)
    return file.read(file.size)


def _parquet(file: SourceFile, whole: bool) -> Rows:
    import pyarrow
    from pyarrow import parquet

    try:
        with file.opened() as content:
            table = parquet.ParquetFile(content, buffer_size=2**20)
            _check_size(file.name, whole * table.metadata.num_rows * table.metadata.num_columns)
            at_once = min(max(2**24 * table.metadata.num_rows // file.size, 1), 2**14)
            batches = (
                [column.to_pylist() for column in batch.columns] for batch in table.iter_batches(at_once)
            )
            yield table.schema_arrow.names
            yield from (list(map(_as_text, row)) for batch in batches for row in zip(*batch, strict=True))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file.name} cannot be read as Parquet: {error}") from None


def _spreadsheet(file: SourceFile, is_expected: Callable[[str], object]) -> list[list[str]]:
    """The one sheet that holds most of what is expected."""
    from python_calamine import CalamineError, load_workbook

    sheets = {}
    try:
        book = load_workbook(io.BytesIO(_content(file)))
        merges = not file.name.lower().endswith(".ods")  # where calamine cannot tell them
        for sheet in (book.get_sheet_by_name(name, load_merged_cells=merges) for name in book.sheet_names):
            _check_size(file.name, sheet.height * sheet.width)
            rows = [
                [_as_text(cell).removesuffix(".0" * isinstance(cell, float)) for cell in row]
                for row in sheet.to_python()
            ]
            if merges and sheet.start:
                _fill_down(rows, sheet.merged_cell_ranges, *sheet.start)
            sheets[sheet.name] = list(filter(any, rows))
    except CalamineError as error:
        raise UserError(f"{file.name} cannot be read as a spreadsheet: {error}") from None
    fits = {name: _fit(rows[:2000], is_expected)[0] for name, rows in sheets.items() if rows}
    if len(best := [name for name in fits if fits[name] == max(fits.values())]) > 1:
        raise UserError(
            f"The sheets {short_list(best)} of {file.name} could each be meant. Save one by itself."
        )
    return sheets[best[0]] if best else []


def _fill_down(
    rows: list[list[str]], merged: list[tuple[tuple[int, int], tuple[int, int]]], top: int, left: int
) -> None:
    """A cell that spans several rows, such as a patient's id, is stored in the first alone."""
    for (first, column), (last, _) in merged:
        if first >= top and 0 <= column - left < len(rows[0]):
            for row in filter(any, rows[first - top + 1 : last - top + 1]):
                row[column - left] = rows[first - top][column - left]


def _delimited(file: SourceFile, separator: str, quoted: bool) -> Rows:
    with _text(file) as text:
        yield from _split(text, separator, quoted, quoted)


def _split(text: IO[str], separator: str, strict: bool = False, quoted: bool = True) -> Rows:
    """The rows that are not empty."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting)
    try:
        yield from (cells for row in rows if any(cells := [cell.strip() for cell in row]))
    except csv.Error as error:
        raise csv.Error(f"{error}, on line {rows.line_num}") from None


def _has_quoting(file: SourceFile) -> bool:
    """Many programs quote nothing in TSV, and then a text that begins with a quote would swallow rows."""
    literal = list(map(len, _delimited(file, "\t", quoted=False)))
    try:
        quoted = list(map(len, _delimited(file, "\t", quoted=True)))
    except UserError:
        return False
    return not (0 < len(quoted) < len(literal) and set(literal[-len(quoted) :]) == {quoted[-1]} != {1})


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


def distinct_keys(name: str, header: Iterable[Any]) -> list[str]:
    keys = [column_key(str(cell)) or f"unnamed_{place + 1}" for place, cell in enumerate(header)]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise UserError(
            f"{name} has several columns named {short_list(repeated)}. Rename them, or add a header row."
        )
    return keys


def _check_size(name: str, cells: int) -> None:
    if cells > MOST_CELLS:
        raise UserError(f"{name} has more than the limit of {MOST_CELLS:,} cells.")
