"""Quality of scores, and of the decisions that a band makes from them."""

import numpy as np

from pnpscale.band.certificate import ClassScores
from pnpscale.band.decision import Band


def auc(negatives: ClassScores, positives: ClassScores) -> float | None:
    """The chance that a positive outscores a negative, with ties counted as half."""
    pairs = negatives.weights.sum() * positives.weights.sum()
    if not pairs:
        return None
    order = np.argsort(negatives.scores)
    scores, below = negatives.scores[order], np.concatenate([[0], np.cumsum(negatives.weights[order])])
    beaten = (
        below[scores.searchsorted(positives.scores, "left")]
        + below[scores.searchsorted(positives.scores, "right")]
    )
    return float(positives.weights @ beaten / 2 / pairs)


def quality(band: Band, negatives: ClassScores, positives: ClassScores) -> dict[str, float | None]:
    """Accuracy and Youden's J at 0.5, AUC, and the undecided share. None where a class is lacking."""
    scores = np.concatenate([negatives.scores, positives.scores])
    weights = np.concatenate([negatives.weights, positives.weights])
    right = [negatives.scores < 0.5, positives.scores >= 0.5]
    specificity, sensitivity = _share(right[0], negatives.weights), _share(right[1], positives.weights)
    return {
        "auc": auc(negatives, positives),
        "accuracy": _share(np.concatenate(right), weights),
        "youden_j": None if specificity is None or sensitivity is None else sensitivity + specificity - 1,
        "undecided": _share(band.choose(scores, (False, True, False)), weights),
    }


def error_rates(band: Band, negatives: ClassScores, positives: ClassScores) -> dict[str, float | None]:
    """The two rates that the band bounds."""
    return {
        "fpr": _share(negatives.scores > band.upper, negatives.weights),
        "fnr": _share(positives.scores < band.lower, positives.weights),
    }


def _share(chosen: np.ndarray, weights: np.ndarray) -> float | None:
    return float(weights[chosen].sum() / weights.sum()) if weights.sum() else None
