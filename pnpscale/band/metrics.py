"""Quality of scores, and of the decisions that a band makes from them, with 95% intervals.

Cases of one group are not independent. So an interval is Clopper and Pearson's for the number of independent
cases that would give the variance seen between groups (Korn and Graubard).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from pnpscale.band.certificate import ClassScores, is_below
from pnpscale.band.decision import DECISIONS, Band

TAIL = 0.025


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Tally:
    """Counts per case: of its pixels, or of the one answer that a classifier gives."""

    zones: np.ndarray  # cases × (not-P, P, ambiguous) × (called not-P, undecided, called P)
    found: np.ndarray  # cases × (not-P, P): how many score 0.5 or more
    groups: np.ndarray

    def __getitem__(self, cases: np.ndarray) -> "Tally":
        return Tally(self.zones[cases], self.found[cases], self.groups[cases])

    @property
    def confusion(self) -> dict[str, dict[str, int]]:
        """By the truth: how many got each answer, and how many lie on each side of 0.5."""
        answers, high = self.zones[:, :2].sum(0).tolist(), self.found.sum(0).tolist()
        return {
            truth: dict(zip(DECISIONS, own, strict=True)) | {"below 0.5": sum(own) - found, "from 0.5": found}
            for truth, own, found in zip(("not-P", "P"), answers, high, strict=True)
        }

    @property
    def sizes(self) -> np.ndarray:
        return self.zones[:, :2].sum(2)

    @property
    def errors(self) -> np.ndarray:
        """Per case, its not-P called P and its P called not-P."""
        return np.column_stack([self.zones[:, 0, 2], self.zones[:, 1, 0]])

    @property
    def dice(self) -> np.ndarray:
        total = self.found.sum(1) + self.sizes[:, 1]
        return np.where(total > 0, 2 * self.found[:, 1] / np.maximum(total, 1), 1)


def auc(negatives: ClassScores, positives: ClassScores) -> float | None:
    """The chance that a positive outscores a negative, with ties counted as half."""
    if not (negatives.weights.sum() and positives.weights.sum()):
        return None
    return float(np.average(_share_below(negatives, positives.scores), weights=positives.weights))


def plain_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """Of cases that weigh alike, among which both classes occur."""
    return auc(ClassScores.of(scores[~positive]), ClassScores.of(scores[positive])) or 0.0


def auc_influence(probabilities: np.ndarray, tally: Tally) -> tuple[float, np.ndarray]:
    """A classifier's AUC or NaN, and each case's share in its error, as DeLong has it."""
    members, influence = tally.sizes.T > 0, np.zeros(len(probabilities))
    negatives, positives = (ClassScores.of(probabilities[member]) for member in members)
    if (value := auc(negatives, positives)) is None:
        return math.nan, influence
    influence[members[0]] = (1 - _share_below(positives, negatives.scores) - value) / negatives.units
    influence[members[1]] = (_share_below(negatives, positives.scores) - value) / positives.units
    return value, influence


def auc_estimate(probabilities: np.ndarray, tally: Tally) -> Estimate | None:
    rarer = min(len(np.unique(tally.groups[member])) for member in tally.sizes.T > 0)
    return _estimate(*auc_influence(probabilities, tally), tally.groups, rarer) if rarer else None


def decision_estimates(tally: Tally) -> dict[str, Estimate | None]:
    """All but the undecided shares and the two errors are at 0.5. None where a class is lacking."""
    sizes, groups = tally.sizes, tally.groups
    right = np.column_stack([sizes[:, 0] - tally.found[:, 0], tally.found[:, 1]])
    specificity, sensitivity = (proportion(right[:, side], sizes[:, side], groups) for side in (0, 1))
    rates = [_error_shares(tally, side, sizes[:, side]) for side in (0, 1)]
    fpr, fnr = (proportion(errors, np.ones(len(errors)), np.arange(len(errors))) for errors in rates)
    return {
        "accuracy": proportion(right.sum(1), sizes.sum(1), groups),
        "sensitivity": sensitivity,
        "specificity": specificity,
        "ppv": proportion(right[:, 1], tally.found.sum(1), groups),
        "npv": proportion(right[:, 0], sizes.sum(1) - tally.found.sum(1), groups),
        "youden_j": _youden_j(sensitivity, specificity) if sensitivity and specificity else None,
        "undecided": proportion(tally.zones[:, :2, 1].sum(1), sizes.sum(1), groups),
        "fpr": fpr,
        "fnr": fnr,
        "ambiguous_undecided": proportion(tally.zones[:, 2, 1], tally.zones[:, 2].sum(1), groups),
    }


def proportion(part: np.ndarray, whole: np.ndarray, groups: np.ndarray) -> Estimate | None:
    if not whole.sum():
        return None
    value = part.sum() / whole.sum()
    counted = whole > 0
    influence = (part - value * whole)[counted] / whole.sum()
    return _estimate(value, influence, groups[counted], len(np.unique(groups[counted])))


def contradicted(band: Band, tally: Tally) -> list[str]:
    """Which of `fpr` and `fnr` are above their certified limits by more than chance explains."""
    names = []
    for side, (name, limit) in enumerate(zip(("fpr", "fnr"), band.limits, strict=True)):
        sizes = tally.sizes.sum(1) if band.rule == "joint" else tally.sizes[:, side]
        errors = _error_shares(tally, side, sizes)
        if band.certified and len(errors) and is_below(1 - errors, 1 - limit, TAIL, int(sizes.sum())):
            names.append(name)
    return names


def _error_shares(tally: Tally, side: int, sizes: np.ndarray) -> np.ndarray:
    """One for each patient, in which each mask counts once however large it is, as in the certificate."""
    counted = sizes > 0
    cases = ClassScores.of(tally.errors[counted, side] / sizes[counted], tally.groups[counted])
    return np.bincount(cases.members, cases.weights * cases.scores, cases.units).clip(0, 1)


def _share_below(side: ClassScores, scores: np.ndarray) -> np.ndarray:
    order = np.argsort(side.scores)
    own, below = side.scores[order], np.concatenate([[0], np.cumsum(side.weights[order])])
    return (
        (below[own.searchsorted(scores, "left")] + below[own.searchsorted(scores, "right")]) / 2 / below[-1]
    )


def _estimate(value: float, influence: np.ndarray, groups: np.ndarray, units: int) -> Estimate:
    value = float(np.clip(value, 0, 1))
    variance = np.square(np.bincount(np.unique(groups, return_inverse=True)[1], influence)).sum()
    cases = value * (1 - value) / variance if variance > 1e-18 and 0 < value < 1 else units
    hits, misses = value * cases, (1 - value) * cases
    low = betaincinv(hits, misses + 1, TAIL) if hits else 0
    high = betaincinv(hits + 1, misses, 1 - TAIL) if misses else 1
    return Estimate(value, float(low), float(high))


def _youden_j(*rates: Estimate) -> Estimate:
    """The two rates come from different cases, so their margins add in squares."""
    value = sum(rate.value for rate in rates) - 1
    down, up = (math.hypot(*(rate[end] - rate.value for rate in rates)) for end in (1, 2))
    return Estimate(value, value - down, value + up)
