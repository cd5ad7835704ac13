"""The columns by which `evaluate` may divide the cases. Ids and free text are not kept."""

from collections.abc import Iterable, Mapping, Sequence

from pnpscale.data.dataset import MOST_SUBGROUPS
from pnpscale.decode.cells import kind_of
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.patients import ID_COLUMN, PATIENT_COLUMN


def subgroup_columns(columns: Mapping[str, Sequence[str]]) -> list[str]:
    return [
        name
        for name, cells in columns.items()
        if not PATIENT_COLUMN.fullmatch(name)
        and (
            len(set(cells)) <= MOST_SUBGROUPS
            or (kind_of(cells[:1000]) == "number" and not ID_COLUMN.fullmatch(name))
        )
    ]


def keep_cells(items: Iterable[Item], columns: Mapping[str, Sequence[str]], findings: Findings) -> None:
    """Each column has a cell for each of the items."""
    each = zip(*(columns[name] for name in findings.columns), strict=True)
    for cells, item in zip(each, items, strict=False):
        item.cells = findings.cells.add(cells)
