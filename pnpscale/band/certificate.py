"""The narrowest band whose two error rates are both at most ε, with probability 1 − δ.

Each rate is monotone in one threshold, so one bound at δ/2 per side certifies it (Learn-then-Test).
"""

import bisect
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pnpscale.band.decision import Band
from pnpscale.config.band import BandConfig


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


def epsilon_in_reach(units: int, delta: float) -> float:
    """The smallest ε that so many independent cases can certify."""
    return 1 - (delta / 2) ** (1 / units) if units else 1.0


def class_scores(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, joint: bool = False
) -> tuple[ClassScores, ...]:
    """Of labels 0 and 1. A unit's weight is spread over its cases of one class or, if `joint`, of both."""
    if not joint:
        return tuple(ClassScores.of(scores[labels == label], groups[labels == label]) for label in (0, 1))
    both, clear = ClassScores.of(scores[labels <= 1], groups[labels <= 1]), labels[labels <= 1]
    return tuple(
        ClassScores(both.scores[clear == label], both.weights[clear == label], both.units) for label in (0, 1)
    )


def certify(
    probabilities: ArrayLike,
    labels: ArrayLike,
    epsilon: float | tuple[float, float] = 0.05,
    delta: float = 0.1,
    groups: ArrayLike | None = None,
    joint: bool = False,
) -> Band:
    """Fit a band on held-out cases labelled 0 (not-P) or 1 (P). Cases in one group count as one unit.

    A pair of `epsilon` limits negatives called P, then positives called not-P. With `joint`, the limits are
    shares of all cases.
    """
    scores, classes = np.asarray(probabilities, np.float64), np.asarray(labels)
    units = np.arange(scores.size) if groups is None else np.asarray(groups)
    if scores.ndim != 1 or not scores.shape == classes.shape == units.shape:
        raise ValueError("probabilities, labels and groups must be flat and of one length")
    if not ((scores >= 0) & (scores <= 1)).all() or not np.isin(classes, (0, 1)).all():
        raise ValueError("probabilities must lie in [0, 1], and labels must be 0 or 1")
    false_p, false_not_p = np.broadcast_to(epsilon, 2).tolist()
    if not all(0 < value < 1 for value in (false_p, false_not_p, delta)):
        raise ValueError("epsilon and delta must lie between 0 and 1")
    config = BandConfig(
        epsilon_fp=false_p, epsilon_fn=false_not_p, delta=delta, rule="joint" if joint else "class"
    )
    return certify_classes(class_scores(scores, classes, units, joint), config)


def certify_classes(classes: tuple[ClassScores, ...], config: BandConfig) -> Band:
    """With too few cases, the fixed band stands in."""
    (negatives, positives), limits, delta = classes, config.limits, config.delta
    certified = config.rule != "fixed" and all(
        side.weights.any() and side.units >= cases_needed(limit, delta)
        for side, limit in zip(classes, limits, strict=True)
    )
    lower, upper = config.beta, 1 - config.alpha
    if certified:
        upper = _threshold(negatives, 1, limits[0], delta / 2)
        lower = _threshold(positives, -1, limits[1], delta / 2)
    if upper < lower:  # any single cut between them keeps both bounds
        lower = upper = min(max(0.5, upper), lower)
    return Band(
        lower, upper, max(limits), delta, certified, negatives.units, positives.units, config.rule, *limits
    )


def _threshold(side: ClassScores, errors_lie: int, epsilon: float, delta: float) -> float:
    """The least extreme score beyond which (above for 1, below for -1) lies only a certifiable error."""
    order = np.argsort(-errors_lie * side.scores, kind="stable")
    # The weight ahead of each score. Ties with it are counted as errors but never are, which is safe.
    errors = np.cumsum(side.weights[order]) - side.weights[order]
    binary = bool((side.weights == 1).all())
    allowed = bisect.bisect(errors, delta, key=lambda error: p_value(error, side.units, epsilon, binary))
    return float(side.scores[order[max(allowed, 1) - 1]])


def p_value(errors: float, units: int, epsilon: float, binary: bool) -> float:
    """A bound on the chance of so few errors if the true rate were ε: exact, or Hoeffding-Bentkus."""
    from scipy.special import bdtr, rel_entr  # here, so that predicting does not wait for SciPy

    binomial = float(bdtr(min(math.ceil(errors - 1e-9), units), units, epsilon))
    if binary:
        return binomial
    rate = min(max(errors / units, 0), epsilon)
    hoeffding = math.exp(-units * (rel_entr(rate, epsilon) + rel_entr(1 - rate, 1 - epsilon)))
    return min(hoeffding, math.e * binomial)
