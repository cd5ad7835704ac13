"""Numbers as people type them: with a decimal point or comma, grouped digits, a percent or currency sign."""

import re
from collections.abc import Iterable
from functools import cached_property

from pnpscale.decode.files import fold
from pnpscale.system.errors import UserError

_PLAIN = re.compile(r"[+-]?(\d+(\.\d{0,2}|\.\d{4,})?|0?\.\d+)")  # most cells, and never ambiguous
_BY_MARK = {
    mark: re.compile(rf"[+-]?(?=\{mark}?\d)([1-9]\d{{0,2}}(\{other}\d{{3}})+|\d*)(\{mark}\d*)?(e[+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_ORNAMENTS = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))| ?[%$€£] ?")
_LIMIT = re.compile(r"([<≤>≥])=? ?(.*)")
_AS_IN_ACCOUNTS = re.compile(r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$")  # (1.5) and 1.5- are negative
LARGEST = 1e100  # so that no statistic overflows


def readings(cell: str) -> dict[str, float]:
    """Its value by each decimal mark that it could have. Empty if it is no number."""
    if _PLAIN.fullmatch(cell) and len(cell) < 100:
        return dict.fromkeys("." if "." in cell else ".,", float(cell))
    text = _ORNAMENTS.sub("", " ".join(fold(cell).split()).replace("−", "-"))
    text = _AS_IN_ACCOUNTS.sub(r"-\1\2", text)
    # Too low to measure is taken as half the limit.
    if (limit := _LIMIT.fullmatch(text)) and not _LIMIT.match(limit[2]):
        return {
            mark: value - (abs(value) / 2 or 1) * (limit[1] in "<≤")
            for mark, value in readings(limit[2]).items()
        }
    values = {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, pattern in _BY_MARK.items()
        if pattern.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if abs(value) < LARGEST}


class Numbers:
    """The numbers of one file. Its other cells tell what 1,234 and 1.234 mean."""

    def __init__(
        self, name: str, cells: Iterable[str], separator: str, decimal: str | None, usual: str | None = None
    ) -> None:
        """`usual` is the mark that the model's own table was said to have."""
        self._name, self._cells, self._separator = name, cells, separator
        self._usual = usual if separator != "," else None
        self._given = decimal or ("" if separator else ".")

    @cached_property
    def _marks(self) -> set[str]:
        """Finding them reads every cell, so it waits for an ambiguous one."""
        if self._given:
            return {self._given}
        return {mark for found in map(readings, self._cells) if len(found) == 1 for mark in found}

    def value(self, cell: str) -> float | None:
        found = readings(cell)
        if len(set(found.values())) < 2:
            return next(iter(found.values()), None)
        if len(self._marks) == 1:
            return found[min(self._marks)]
        if not self._marks and self._usual:
            return found[self._usual]
        # Where the comma is the decimal mark, spreadsheets separate by semicolons.
        if not self._marks and "." in cell and self._separator != ";":
            return found["."]
        raise UserError(
            f"In {self._name}, {cell} could be {found['.']:g} or {found[',']:g}. "
            "Name the decimal mark with decimal=. or decimal=,"
        )
