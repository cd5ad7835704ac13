"""Text to rows of cells."""

import csv
import io
import re

from pnpscale.data.files import SourceFile, fold
from pnpscale.errors import UserError

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
SPREADSHEETS = (".xls", ".xlsx", ".ods")

csv.field_size_limit(2**30)


def column_key(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", fold(heading).lstrip("# "))


def text_of(file: SourceFile) -> str:
    if file.name.lower().endswith(SPREADSHEETS):
        raise UserError(f"{file.name} is a spreadsheet. Save it as CSV UTF-8.")
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{file.name} holds NUL bytes, as UTF-16 and binary files do. Save it as CSV UTF-8.")
    return text


def cut(text: str, separator: str, strict: bool = False, quoted: bool = True) -> list[list[str]]:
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


def unreadable(name: str, error: Exception) -> UserError:
    return UserError(f"{name} cannot be read as a table ({error}). Is a quote left open?")
