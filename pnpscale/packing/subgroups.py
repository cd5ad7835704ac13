"""The columns by which `evaluate` may divide the cases. Ids and free text are not kept."""

import sys
from collections.abc import Mapping, Sequence

from pnpscale.data.dataset import MOST_SUBGROUPS
from pnpscale.decode.cells import kind_of
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.patients import ID_COLUMN, PATIENT_COLUMN


def keep_columns(items: Sequence[Item], columns: Mapping[str, Sequence[str]], findings: Findings) -> None:
    """Each column has a cell for each of the items."""
    kept = {
        name: cells
        for name, cells in columns.items()
        if not PATIENT_COLUMN.fullmatch(name)
        and (
            len(set(cells)) <= MOST_SUBGROUPS
            or (kind_of(cells[:1000]) == "number" and not ID_COLUMN.fullmatch(name))
        )
    }
    findings.columns = list(kept)
    for item, cells in zip(items, zip(*kept.values(), strict=True), strict=False):
        item.cells = tuple(map(sys.intern, cells))
