"""What a paper asks for beyond the overall figures: subgroups, patients, and another model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from pnpscale.band.metrics import TAIL, Estimate, Tally, decision_estimates
from pnpscale.data.dataset import MOST_SUBGROUPS
from pnpscale.decode.cells import is_missing, is_no_number
from pnpscale.decode.labels import label_key
from pnpscale.decode.numbers import Numbers, readings
from pnpscale.tasks.base import Answering
from pnpscale.tasks.scores import Judged

MISSING, FEW_VALUES = "(missing)", 10  # more numbers than that are cut into quarters


def subgroups(column: str, cells: Sequence[str]) -> dict[str, np.ndarray]:
    """Which cases are in each, by its name. Spellings that differ only in case are one."""
    distinct = {cell for cell in cells if not is_no_number(cell)}
    words = sum(not readings(cell) for cell in distinct)
    if len(distinct) > (MOST_SUBGROUPS if words else FEW_VALUES):
        numbers = Numbers(f"the column '{column}'", distinct, ",", None)
        values = np.array([numbers.value(cell) for cell in cells], float)
        edges = np.unique(np.nanquantile(values, [0.25, 0.5, 0.75], method="lower"))
        parts = [(edges.searchsorted(values) == at) & ~np.isnan(values) for at in range(len(edges) + 1)]
        found = {f"{values[own].min():g} to {values[own].max():g}": own for own in parts if own.any()}
        return found | ({MISSING: np.isnan(values)} if np.isnan(values).any() else {})
    spellings = {label_key(cell): cell for cell, _ in reversed(Counter(cells).most_common())}
    names = np.array([MISSING if is_missing(cell) else spellings[label_key(cell)] for cell in cells])
    return {str(name): names == name for name in np.unique(names)}


def figures_of(task: Answering, probabilities: np.ndarray, tally: Tally) -> dict[str, Any]:
    return as_json(task.headline(probabilities, tally) | decision_estimates(tally), tally)


def as_json(estimates: Mapping[str, Estimate | None], tally: Tally) -> dict[str, Any]:
    return {
        **{name: estimate and estimate.value for name, estimate in estimates.items()},
        "intervals": {name: estimate[1:] for name, estimate in estimates.items() if estimate},
        "confusion": tally.confusion,
        "cases": len(tally.groups),
        "groups": len(np.unique(tally.groups)),
    }


def by_subgroup(task: Answering, judged: Judged, columns: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    return {
        column: {
            name: figures_of(task, judged.probabilities[own], judged.tally[own])
            for name, own in subgroups(column, cells).items()
        }
        for column, cells in columns.items()
    }


def per_patient(task: Answering, judged: Judged) -> dict[str, Any] | None:
    """None where each patient has one case. A patient's masks are pooled."""
    tally = judged.tally
    patients, each = np.unique(tally.groups, return_inverse=True)
    if len(patients) == len(each):
        return None
    zones = np.zeros((len(patients), 3, 3), int)
    found = np.zeros((len(patients), 2), int)
    highest = np.zeros(len(patients))
    np.add.at(zones, each, tally.zones)
    np.add.at(found, each, tally.found)
    np.maximum.at(highest, each, np.where(tally.sizes.any(1), judged.probabilities, 0))
    if not task.pixels:  # a patient is P if any case is, and gets the answer that lies nearest to P
        truths, called = zones[:, :2].any(2), zones[:, :2].any(1)
        truth = truths & ~np.outer(truths[:, 1], [True, False])
        answer = np.eye(3, dtype=int)[2 - called[:, ::-1].argmax(1)]
        zones = np.pad(truth, [(0, 0), (0, 1)])[..., None] * answer[:, None]
        found = truth * (highest >= 0.5)[:, None]
    return figures_of(task, highest, Tally(zones, found.astype(int), patients))


def paired_test(task: Answering, first: Judged, second: Judged) -> dict[str, Any] | None:
    """Of the difference in the headline figure, on the same cases. For AUC it is DeLong's, by patient."""
    own, other = (task.influence(each.probabilities, each.tally) for each in (first, second))
    sums = np.bincount(np.unique(first.tally.groups, return_inverse=True)[1], own[1] - other[1])
    if math.isnan(own[0]) or len(sums) < 2:
        return None
    difference, freedom = own[0] - other[0], len(sums) - 1
    error = math.sqrt(np.square(sums).sum() * len(sums) / freedom)
    margin = float(stdtrit(freedom, 1 - TAIL) * error)
    return {
        "measure": task.measure,
        "model": own[0],
        "other": other[0],
        "difference": difference,
        "interval": [difference - margin, difference + margin],
        "p": float(2 * stdtr(freedom, -abs(difference) / error)) if error else float(not difference),
    }
