"""The narrowest band around 0.5 whose two error rates are both at most ε, with probability 1 − δ.

Each rate is monotone in one threshold, so one bound at δ/2 per side certifies it (Learn-then-Test).
"""

import bisect
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from pnpscale.band.decision import Band
from pnpscale.config.band import EPSILON, BandConfig

MARGIN = 1e-3  # of a logit: more than another batch, device or runtime changes it by


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class. Each independent unit (case, patient, image) has a total weight of 1."""

    scores: np.ndarray
    weights: np.ndarray
    members: np.ndarray  # each score's unit, counted from 0
    units: int

    @classmethod
    def of(cls, scores: np.ndarray, groups: np.ndarray | None = None) -> "ClassScores":
        groups = np.arange(len(scores)) if groups is None else groups
        _, unit, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        return cls(scores, 1 / sizes[unit], unit, len(sizes))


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
        ClassScores(both.scores[own], both.weights[own], both.members[own], both.units)
        for own in (clear == 0, clear == 1)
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


def certify_classes(classes: tuple[ClassScores, ...], config: BandConfig, pixels: bool = False) -> Band:
    """With too few cases, the fixed band stands in."""
    (negatives, positives), limits, delta = classes, config.limits, config.delta
    certified = config.rule != "fixed" and all(
        side.weights.any() and side.units >= cases_needed(limit, delta)
        for side, limit in zip(classes, limits, strict=True)
    )
    lower, upper = config.beta, 1 - config.alpha
    if certified:

        @cache  # at the usual limits, both calls are the same
        def thresholds(false_p: float, false_not_p: float) -> tuple[float, float]:
            return _threshold(negatives, 1, false_p, delta / 2), _threshold(
                positives, -1, false_not_p, delta / 2
            )

        least_upper, most_lower = thresholds(*limits)
        # Classes that separate leave a gap where neither is usual. The band covers it, up to the fixed one.
        # At a loose limit any two classes would seem to separate.
        start, end = thresholds(*(min(limit, EPSILON) for limit in limits))
        gap = (max(start, lower), min(end, upper)) if start < end else (0.5, 0.5)
        lower = beyond_rounding(min(most_lower, gap[0], 0.5), -1)
        upper = beyond_rounding(max(least_upper, gap[1], 0.5), 1)
    unit = (
        "pixels" if pixels else "patients" if any((side.weights < 1).any() for side in classes) else "cases"
    )
    counts = negatives.units, positives.units
    return Band(lower, upper, max(limits), delta, certified, *counts, config.rule, *limits, unit=unit)


def beyond_rounding(probability: float, direction: int) -> float:
    """So that cases which tie with it stay on their side, also as probabilities in fp32."""
    odds = probability * math.exp(direction * MARGIN)
    moved = odds / (odds + 1 - probability)
    coarse = probability * (1 + direction * 2**-22)
    return min(max(moved, coarse), 1) if direction > 0 else min(moved, coarse)


def _threshold(side: ClassScores, errors_lie: int, epsilon: float, delta: float) -> float:
    """The least extreme score beyond which (above for 1, below for -1) lies only a certifiable error."""
    outward = errors_lie * side.scores

    def fails(edge: float) -> bool:
        errors = np.bincount(side.members, side.weights * (outward > edge), side.units)
        return not is_below(errors, epsilon, delta, len(outward))

    edges = np.unique(outward[side.weights > 0])[::-1]
    return errors_lie * float(edges[max(bisect.bisect(edges, False, key=fails), 1) - 1])


def is_below(errors: np.ndarray, epsilon: float, delta: float, cases: int) -> bool:
    """Whether the units' shares of `errors` show, wrongly with a chance of at most δ, a mean below ε.

    The bound is chosen by the number of `cases` alone, since choosing by the errors would void it.
    """
    from scipy.optimize import brentq  # here, so that predicting does not wait for SciPy
    from scipy.special import bdtr, rel_entr

    units = len(errors)
    # Where few units have several cases, counting them as wholly wrong costs less than the exact bound gains.
    if cases / units - 1 <= 0.5 / math.sqrt(units * min(epsilon, 1 - epsilon)):
        return bool(bdtr(np.count_nonzero(errors > 1e-9), units, epsilon) <= delta)

    def evidence(rate: float) -> float:
        return units * (rel_entr(rate, epsilon) + rel_entr(1 - rate, 1 - epsilon)) + math.log(delta)

    # A bet against ε (Waudby-Smith and Ramdas, 2024). At this stake it is never looser than Hoeffding's.
    critical = brentq(evidence, 0, epsilon) if evidence(0) > 0 else 0
    stake = (epsilon - critical) / (epsilon * (1 - epsilon))
    return bool(np.log(np.maximum(1 + stake * (epsilon - errors), 1e-300)).sum() >= -math.log(delta))
