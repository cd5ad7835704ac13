"""The narrowest band whose two error rates are both at most ε, with probability 1 − δ.

Each rate is monotone in one threshold, so one bound at δ/2 per side certifies it (Learn-then-Test).
"""

import bisect
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pnpscale.band.decision import Band

UNCERTIFIED = (0.1, 0.9)  # the fixed band that stands in when there are too few cases


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class. Each independent unit (case, patient, image) has a total weight of 1."""

    scores: np.ndarray
    weights: np.ndarray
    units: int

    @classmethod
    def of(cls, scores: np.ndarray, groups: np.ndarray | None = None) -> "ClassScores":
        groups = np.arange(len(scores)) if groups is None else groups
        _, unit, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        return cls(scores, 1 / sizes[unit], len(sizes))


def cases_needed(epsilon: float, delta: float) -> int:
    """The fewest independent cases of each class that can certify ε."""
    return math.ceil(math.log(delta / 2) / math.log1p(-epsilon))


def certify(
    probabilities: ArrayLike,
    labels: ArrayLike,
    epsilon: float = 0.05,
    delta: float = 0.1,
    groups: ArrayLike | None = None,
) -> Band:
    """Fit a band on held-out cases labelled 0 (not-P) or 1 (P). Cases in one group count as one unit."""
    scores, classes = np.asarray(probabilities, np.float64), np.asarray(labels)
    units = np.arange(scores.size) if groups is None else np.asarray(groups)
    if scores.ndim != 1 or not scores.shape == classes.shape == units.shape:
        raise ValueError("probabilities, labels and groups must be flat and of one length")
    if not ((scores >= 0) & (scores <= 1)).all() or not np.isin(classes, (0, 1)).all():
        raise ValueError("probabilities must lie in [0, 1], and labels must be 0 or 1")
    negatives, positives = (
        ClassScores.of(scores[classes == label], units[classes == label]) for label in (0, 1)
    )
    return certify_classes(negatives, positives, epsilon, delta)


def certify_classes(negatives: ClassScores, positives: ClassScores, epsilon: float, delta: float) -> Band:
    if not (0 < epsilon < 1 and 0 < delta < 1):
        raise ValueError("epsilon and delta must lie between 0 and 1")
    certified = min(negatives.units, positives.units) >= cases_needed(epsilon, delta)
    lower, upper = UNCERTIFIED
    if certified:
        upper = _threshold(negatives, 1, epsilon, delta / 2)
        lower = _threshold(positives, -1, epsilon, delta / 2)
    if upper < lower:  # any single cut between them keeps both bounds
        lower = upper = min(max(0.5, upper), lower)
    return Band(lower, upper, epsilon, delta, certified, negatives.units, positives.units)


def _threshold(side: ClassScores, errors_lie: int, epsilon: float, delta: float) -> float:
    """The least extreme score beyond which (above for 1, below for -1) lies only a certifiable error."""
    order = np.argsort(-errors_lie * side.scores, kind="stable")
    # The weight ahead of each score. Ties with it are counted as errors but never are, which is safe.
    errors = np.cumsum(side.weights[order]) - side.weights[order]
    binary = bool((side.weights == 1).all())
    allowed = bisect.bisect(errors, delta, key=lambda error: _p_value(error, side.units, epsilon, binary))
    return float(side.scores[order[max(allowed, 1) - 1]])


def _p_value(errors: float, units: int, epsilon: float, binary: bool) -> float:
    """A bound on the chance of so few errors if the true rate were ε: exact, or Hoeffding-Bentkus."""
    from scipy.special import bdtr, rel_entr  # here, so that predicting does not wait for SciPy

    binomial = float(bdtr(min(math.ceil(errors - 1e-9), units), units, epsilon))
    if binary:
        return binomial
    rate = min(max(errors / units, 0), epsilon)
    hoeffding = math.exp(-units * (rel_entr(rate, epsilon) + rel_entr(1 - rate, 1 - epsilon)))
    return min(hoeffding, math.e * binomial)
