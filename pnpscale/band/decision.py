"""A probability read as P, not-P or undecided."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

DECISIONS = ("not-P", "undecided", "P")
Logits = Any  # an array, or a tensor on any device


@dataclass(frozen=True)
class Band:
    """P above `upper`, not-P below `lower`, undecided from one to the other, both ends included."""

    lower: float
    upper: float
    epsilon: float  # the larger of the two limits
    delta: float
    certified: bool
    negatives: int  # independent calibration cases of each class
    positives: int
    rule: str = "class"  # as band.rule; under joint, both counts are of all cases
    epsilon_fp: float | None = None
    epsilon_fn: float | None = None
    folds: int = 0  # if it was fitted on out-of-fold scores, which makes its guarantee approximate
    unit: str = "cases"  # what the limits are shares of: cases, patients or pixels

    @property
    def limits(self) -> tuple[float, float]:
        return self.epsilon_fp or self.epsilon, self.epsilon_fn or self.epsilon

    def sides(self, logits: Logits) -> tuple[Logits, Logits]:
        """Which fp32 logits lie below the band, and which above. Near 1 a probability would be too coarse."""
        edges = np.array([self.lower, self.upper], np.float64)
        with np.errstate(divide="ignore"):
            lower, upper = (np.log(edges) - np.log1p(-edges)).astype(np.float32).tolist()
        return logits < lower, logits > upper

    def decision(self, probability: float) -> str:
        return DECISIONS[1 + (probability > self.upper) - (probability < self.lower)]

    def choose(self, probabilities: ArrayLike, answers: tuple[Any, Any, Any] = DECISIONS) -> np.ndarray:
        """The first, second or third of `answers` for each probability below, in or above the band."""
        scores = np.asarray(probabilities, np.float64)
        return np.asarray(answers)[1 + (scores > self.upper).astype(np.int8) - (scores < self.lower)]
