"""What each column of a table is to the model, and which ones would mislead it."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from pnpscale.band.metrics import plain_auc
from pnpscale.config.pack import PackConfig
from pnpscale.decode.cells import is_missing, kind_of
from pnpscale.decode.labels import Label
from pnpscale.decode.numbers import readings
from pnpscale.decode.tables import column_key
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.patients import ID_COLUMN
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

MOST_FIELDS = 1024  # attention's cost grows with their square
TELLING_AUC = 0.99
_SAMPLE, _LEAST_ROWS = 5000, 20


def choose_kinds(
    columns: Mapping[str, Sequence[str]], taken: set[str], config: PackConfig, findings: Findings
) -> tuple[dict[str, str], str | None]:
    """The kind of each column that is read, and a column of ids. `taken` hold the label, split and group."""

    def named(key: str) -> list[str]:
        given = getattr(config, key) or []
        names = [column_key(name) for name in ([given] if isinstance(given, str) else given)]
        if unknown := [name for name in names if name not in columns]:
            raise UserError(
                f"{key}={unknown[0]} is not one of the columns, which are: {short_list(columns, 40)}."
            )
        return names

    told = {
        name: kind
        for key, kind in (("categorical", "category"), ("text_column", "text"), ("image_column", "image"))
        for name in named(key)
    }
    chosen, excluded, ids = named("columns"), named("exclude"), named("id_column")
    if clash := taken.intersection([*told, *chosen]):
        raise UserError(
            f"The column '{min(clash)}' gives the label, split or group, so it cannot be an input."
        )
    kinds = {}
    for name, column in columns.items():
        if name in (*taken, *excluded, *ids) or (chosen and name not in chosen and name not in told):
            continue
        cells = [cell for cell in column[:: max(len(column) // _SAMPLE, 1)] if not is_missing(cell)]
        kind = told.get(name) or kind_of(cells or column)
        if kind in ("number", "category") and name not in (*chosen, *told) and _is_id(name, kind, cells):
            ids.append(name)
            findings.warn(
                f"The column '{name}' looks like an id, and is left out. To use it, list it in columns=."
            )
        elif kind:
            kinds[name] = kind
    _check(kinds, findings)
    return kinds, next(iter(ids), None)


def _is_id(name: str, kind: str, cells: list[str]) -> bool:
    distinct = len(set(cells)) / max(len(cells), 1)
    numbers = np.array([min(readings(cell).values(), default=0) for cell in cells])
    if kind == "number" and (numbers % 1).any():
        return False
    if ID_COLUMN.fullmatch(name) and distinct > 0.5:
        return True
    if len(cells) < _LEAST_ROWS or distinct < 0.95:
        return False
    counts_up = (np.diff(numbers) > 0).mean() > 0.95 or np.ptp(numbers) < 1.1 * len(numbers)
    return kind == "category" or bool(counts_up)


def _check(kinds: Mapping[str, str], findings: Findings) -> None:
    by_kind = {
        kind: [name for name in kinds if kinds[name] == kind]
        for kind in ("number", "category", "text", "image")
    }
    if not kinds:
        raise UserError("No column is left to learn from. Name the inputs with columns= or text_column=.")
    if len(by_kind["image"]) > 1:
        raise UserError(
            f"A case has one image, and {short_list(by_kind['image'])} all name one. Use exclude=."
        )
    if (fields := len(by_kind["number"] + by_kind["category"])) > MOST_FIELDS:
        raise UserError(
            f"{fields:,} fields are above the limit of {MOST_FIELDS:,}. Choose some with columns=."
        )
    findings.note(
        "Columns are read as "
        + "; ".join(f"{kind}: {short_list(names, 8)}" for kind, names in by_kind.items() if names)
        + "."
    )


def column_aucs(items: list[Item], kinds: Mapping[str, str], findings: Findings) -> dict[str, float]:
    """How well each field alone tells the label, within the training split."""
    cases = [item for item in items if item.split == "train" and item.label <= Label.P][: 4 * _SAMPLE]
    positive, aucs = np.array([item.label == Label.P for item in cases]), dict[str, float]()
    if positive.all() or not positive.any():
        return aucs
    rows = [list(map((item.row or {}).get, kinds)) for item in cases]
    for (name, kind), cells in zip(kinds.items(), zip(*rows, strict=True), strict=True):
        if kind in ("number", "category"):
            aucs[name] = plain_auc(_others_share(cells, positive), positive)
        if kind == "number":
            ranked = plain_auc(np.array([-np.inf if cell is None else cell for cell in cells]), positive)
            aucs[name] = max(aucs[name], ranked, 1 - ranked)
    if telling := [name for name, auc in aucs.items() if auc >= TELLING_AUC]:
        findings.doubt(
            f"Possible leak: the column {short_list(telling)} alone gives the label away.",
            "If it is known only once the answer is, leave it out with exclude=.",
        )
    return aucs


def _others_share(cells: Sequence[float | str | None], positive: np.ndarray) -> np.ndarray:
    """The share of P among the cases of the other half that have the same value."""
    shares, overall = np.empty(len(cells)), positive.mean()
    for half in (0, 1):
        others, truth = cells[1 - half :: 2], positive[1 - half :: 2]
        counts, hits = Counter(others), Counter(cell for cell, hit in zip(others, truth, strict=True) if hit)
        shares[half::2] = [(hits[cell] + overall) / (counts[cell] + 1) for cell in cells[half::2]]
    return shares
