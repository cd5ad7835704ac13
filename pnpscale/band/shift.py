"""Whether any mixture of the calibration classes explains a batch, which needs no labels.

A case has *views*: its logit first, and then its traits. The test compares, for each view, the share of the
batch below each of some edges. Like the band, it allows any prevalence.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pnpscale.band.certificate import MARGIN, ClassScores, beyond_rounding
from pnpscale.band.decision import Band

LEAST_CASES = 30  # of a batch that can be tested
# Both were set on held-out cases, so that each falsely flags under 2% of batches.
LOGIT_BOUND, TRAIT_ALARMS = 2.8, 0.005  # in standard errors, and as a chance to share among traits and edges
EDGES, PREVALENCES = 21, 50
SAFE_SHARE = 0.75  # of a class, the part that lies furthest from the other
GROSS_IN_SCORES, GROSS_IN_TRAITS = 1 / 6, 1 / 3  # shares of a batch that no mixture explains


@dataclass(frozen=True)
class Shift:
    view: int  # the one that differs most: 0 for the logit, or a trait counted from the end
    gap: float  # the share of the batch that is out of place in it
    gross: bool


@dataclass(frozen=True)
class Reference:
    """What the calibration cases looked like. It holds no single case."""

    edges: np.ndarray  # views × edges
    below: np.ndarray  # classes × views × edges: the share of the class below each edge
    cases: np.ndarray  # of each class
    dependence: np.ndarray  # classes × views: how many cases tell as much as one independent one
    safe: np.ndarray  # the probabilities below and above which a case is typical of not-P and of P

    @classmethod
    def fit(
        cls, views: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: tuple[ClassScores, ...]
    ) -> "Reference":
        """`views` has a row per case, with NaN for what it lacks. Each label is a class of the mixture."""
        known = np.where(np.isnan(views).all(0), 0, views)
        quantiles = np.nanquantile(known, np.linspace(0, 1, EDGES), axis=0).T
        # Clear of the values themselves, so that rounding moves no tied group.
        edges = np.column_stack([quantiles[:, 0] - MARGIN, quantiles + MARGIN])
        members = [labels == label for label in np.unique(labels)]
        return cls(
            edges,
            np.stack([count_below(edges, views[own]) / own.sum() for own in members]),
            np.array([own.sum() for own in members]),
            np.stack([_dependence(views[own], groups[own]) for own in members]),
            np.array([_typical(classes[0], -1), _typical(classes[1], 1)]),
        )

    def shift_of(self, counts: np.ndarray, cases: int) -> Shift | None:
        """`counts` are the batch's `count_below`."""
        if cases < LEAST_CASES:
            return None
        bounds = np.full((len(self.edges), 1), -NormalDist().inv_cdf(TRAIT_ALARMS / 2 / self.edges.size))
        bounds[0] = LOGIT_BOUND
        gaps = []
        for weights in _mixtures(len(self.cases)):
            gap = np.abs(counts / cases - np.tensordot(weights, self.below, 1))
            if (gap <= self._chance_gap(weights, cases, bounds)).all():
                return None
            gaps.append(gap.max(1))
        in_scores, in_all = min(gap[0] for gap in gaps), min(gaps, key=np.max)
        view = 0 if in_scores > 0.8 * in_all.max() else int(in_all.argmax()) - len(in_all)
        gross = in_scores > GROSS_IN_SCORES or in_all.max() > GROSS_IN_TRAITS
        return Shift(view, float(in_all[view] if view else in_scores), bool(gross))

    def explains(self, views: np.ndarray) -> bool:
        return not self.shift_of(count_below(self.edges, views), len(views))

    def band_under(self, shift: Shift | None, band: Band) -> Band:
        """The band that decides a batch."""
        if not shift:
            return band
        lower, upper = (0, 1) if shift.gross else self.safe.tolist()
        return dataclasses.replace(
            band, lower=min(lower, band.lower), upper=max(upper, band.upper), certified=False
        )

    def _chance_gap(self, weights: np.ndarray, cases: int, bounds: np.ndarray) -> np.ndarray:
        """Agresti and Coull's margin for each class, added in squares."""
        # A large batch may be many looks at few patients, so it counts for no more than the reference does.
        in_batch = np.clip(weights * cases, 1, self.cases)
        independent = (1 / (1 / in_batch + 1 / self.cases))[:, None, None] / self.dependence[..., None]
        shares = (independent * self.below + 2) / (independent + 4)
        variance = np.tensordot(weights**2, shares * (1 - shares) / independent, 1)
        return bounds * np.sqrt(variance) + 0.5 / PREVALENCES


def count_below(edges: np.ndarray, views: np.ndarray) -> np.ndarray:
    return np.column_stack([(views < edge).sum(0) for edge in edges.T])


def _mixtures(classes: int) -> np.ndarray:
    steps = PREVALENCES if classes < 4 else PREVALENCES // 5
    parts = (each for each in itertools.product(range(steps + 1), repeat=classes - 1) if sum(each) <= steps)
    return np.array([(*each, steps - sum(each)) for each in parts]) / steps


def _dependence(views: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The design effect of the groups, on being above the median."""
    above = views > np.median(np.nan_to_num(views), 0)
    centred, sums = above - above.mean(0), np.zeros((len(views), views.shape[1]))
    np.add.at(sums, np.unique(groups, return_inverse=True)[1], centred)
    return np.maximum(np.square(sums).sum(0) / np.maximum(np.square(centred).sum(0), 1e-9), 1)


def _typical(side: ClassScores, direction: int) -> float:
    """The inner quartile. Without cases of the class, nothing is typical of it."""
    if not side.weights.any():
        return max(direction, 0)
    share = 1 - SAFE_SHARE if direction > 0 else SAFE_SHARE
    quartile = np.quantile(side.scores, share, weights=side.weights, method="inverted_cdf")
    return beyond_rounding(float(quartile), -direction)  # a tied group that holds the quartile is typical
