"""A probability read as P, not-P or undecided."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

DECISIONS = ("not-P", "undecided", "P")


@dataclass(frozen=True)
class Band:
    """P above `upper`, not-P below `lower`, undecided from one to the other, both ends included."""

    lower: float
    upper: float
    epsilon: float
    delta: float
    certified: bool
    negatives: int  # independent calibration cases of each class
    positives: int

    def choose(self, probabilities: ArrayLike, answers: tuple[Any, Any, Any] = DECISIONS) -> np.ndarray:
        """The first, second or third of `answers` for each probability below, in or above the band."""
        scores = np.asarray(probabilities, np.float64)
        return np.asarray(answers)[1 + (scores > self.upper).astype(np.int8) - (scores < self.lower)]
