"""The tables behind a report's figures, from the scores of the two classes."""

import dataclasses

import numpy as np
from scipy.special import expit, logit

from pnpscale.band import Band
from pnpscale.band.certificate import ClassScores, certify_classes
from pnpscale.config.band import LIMITS, BandConfig
from pnpscale.tasks.scores import Classes, Scores

Series = dict[str, list[float]]
POINTS = 200


def histogram(cases: Classes, band: Band) -> Series:
    """Each class's share in bins of equal width in the logit."""
    scores = np.concatenate([[band.lower, band.upper], *(side.scores[side.weights > 0] for side in cases)])
    ends = logit(np.clip([scores.min(), scores.max()], 1e-7, 1 - 1e-7))
    edges = expit(np.linspace(ends[0] - 0.1, ends[1] + 0.1, 41))
    table = {"from": edges[:-1].tolist(), "to": edges[1:].tolist()}
    for name, side in zip(("not_p", "p"), cases, strict=True):
        counts = np.histogram(side.scores.clip(edges[0], edges[-1]), edges, weights=side.weights)[0]
        table[name] = (counts / max(counts.sum(), 1e-12)).tolist()
    return table


def roc(cases: Classes) -> Series:
    thresholds, negatives, positives = _pooled(cases)
    rates = [np.append(0, np.cumsum(side[::-1])) / max(side.sum(), 1e-12) for side in (negatives, positives)]
    kept = _thinned(rates[0] + rates[1])
    return {
        "threshold": np.append(1, thresholds[::-1])[kept].tolist(),
        "false_positive_rate": rates[0][kept].tolist(),
        "true_positive_rate": rates[1][kept].tolist(),
    }


def reliability(cases: Classes) -> Series:
    scores, negatives, positives = _pooled(cases)
    bins, both = np.minimum(scores * 10, 9).astype(int), negatives + positives
    counts, stated, observed = (np.bincount(bins, values) for values in (both, both * scores, positives))
    used = counts > 0
    return {
        "mean_probability": (stated[used] / counts[used]).tolist(),
        "share_p": (observed[used] / counts[used]).tolist(),
        "count": counts[used].tolist(),
    }


def risk_coverage(cases: Classes) -> Series:
    """The error at 0.5 among the most confident answers."""
    scores, negatives, positives = _pooled(cases)
    order = np.argsort(-np.abs(scores - 0.5), kind="stable")
    answered = np.cumsum((negatives + positives)[order])
    wrong = np.cumsum(np.where(scores >= 0.5, negatives, positives)[order])
    kept = _thinned(answered / answered[-1])
    return {"coverage": (answered / answered[-1])[kept].tolist(), "risk": (wrong / answered)[kept].tolist()}


def price_of_limits(validation: Scores, config: BandConfig, calibration_units: int) -> Series:
    """The share that the band would leave undecided at other values of ε.

    No calibration case takes part, so that those can certify whichever is chosen.
    """
    # Evidence grows with the units, so this δ asks of the validation cases what the real one will of those.
    share = min(side.units for side in validation.units) / max(calibration_units, 1)
    config = dataclasses.replace(config, delta=2 * np.clip((config.delta / 2) ** share, 1e-300, 0.4))
    scores, negatives, positives = _pooled(validation.cases)
    table: Series = {"epsilon": [], "undecided": []}
    for epsilon in LIMITS:
        other = dataclasses.replace(config, epsilon=epsilon, epsilon_fp=None, epsilon_fn=None)
        if (band := certify_classes(validation.units, other)).certified:
            table["epsilon"].append(epsilon)
            table["undecided"].append(
                np.average(band.choose(scores, (0, 1, 0)), weights=negatives + positives)
            )
    return table


def _pooled(cases: tuple[ClassScores, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct scores in ascending order, and each class's weight on them."""
    scores = np.unique(np.concatenate([side.scores[side.weights > 0] for side in cases]))
    negatives, positives = (
        np.bincount(scores.searchsorted(side.scores), side.weights, len(scores) + 1)[:-1] for side in cases
    )
    return scores, negatives, positives


def _thinned(progress: np.ndarray) -> np.ndarray:
    places = progress.searchsorted(np.linspace(0, progress[-1], POINTS))
    return np.unique(np.append(places, len(progress) - 1))
