"""A table's rows as the model takes them, for `pack` and `predict` alike."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from pnpscale.decode.files import IMAGE_SUFFIXES, fold
from pnpscale.decode.labels import label_key
from pnpscale.decode.numbers import Numbers, readings
from pnpscale.decode.tables import Table
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

Cells = Mapping[str, float | str]  # by column key, without the empty ones
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}


def read_cells(
    blocks: Callable[[], Iterable[Table]],
    kinds: Mapping[str, str],
    decimal: str | None,
    usual: str | None = None,
) -> Iterator[tuple[Table, int, Cells, str]]:
    """Each row's block and number, its fields and texts, and what is wrong with it. `kinds` is by column."""
    tables = iter(blocks())
    first = next(tables)
    if missing := [name for name in kinds if name not in first.columns]:
        raise UserError(
            f"{first.name} lacks the column {short_list(missing, 30)}. "
            f"It has: {short_list(first.columns, 30)}."
        )

    def numeric() -> Iterator[str]:
        for table in blocks():
            yield from (
                cell for name in kinds if kinds[name] == "number" for cell in set(table.columns[name])
            )

    numbers = Numbers(first.name, numeric(), first.separator, decimal, usual)
    readers: dict[str, Callable[[str], float | str | None]] = {
        "number": lru_cache(2**16)(lambda cell: "" if is_no_number(cell) else numbers.value(cell)),
        "category": lru_cache(2**16)(
            lambda cell: "" if is_missing(cell) else " ".join(label_key(cell).split())
        ),
        "text": str,
    }
    for table in itertools.chain([first], tables):
        columns = [
            (name, table.columns[name], readers[kind]) for name, kind in kinds.items() if kind != "image"
        ]
        for row in range(len(table)):
            cells, fault = {}, table.faults.get(row, "")
            for name, column, read in columns:
                if (value := read(column[row])) is None:
                    fault = fault or f"'{column[row]}' in the column '{name}' is not a number"
                elif value != "":
                    cells[name] = value
            yield table, row, cells, fault


def is_missing(cell: str) -> bool:
    return len(cell) < 5 and fold(cell) in MISSING


def is_no_number(cell: str) -> bool:
    """These words could be categories, but among numbers they mean a missing one."""
    return is_missing(cell) or cell.lower() in ("none", "missing", "unknown", ".")


def kind_of(column: Sequence[str]) -> str:
    """Nothing for an empty column. A few words among many numbers are mistakes, which reading will report."""
    if not (cells := [cell for cell in column if not is_missing(cell)]):
        return ""
    distinct = {cell for cell in cells if not is_no_number(cell)}
    words = sum(not readings(cell) for cell in distinct)
    numbers = len(distinct) - words
    if (numbers and not words) or (numbers >= 10 and words <= max(5, numbers // 10)):
        return "number"
    if np.mean([cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells]) >= 0.9:
        return "image"
    wordy = np.mean([len(cell.split()) + len(cell) / 20 for cell in cells]) >= 4
    return "text" if wordy and len(set(cells)) > len(cells) / 4 else "category"
