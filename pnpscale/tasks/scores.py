"""What a model's outputs on a split are summed up as."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pnpscale.band import Band
from pnpscale.band.certificate import ClassScores
from pnpscale.band.metrics import Tally
from pnpscale.band.shift import Shift

Classes = tuple[ClassScores, ...]  # negatives, positives
Answers = Iterable[tuple[np.ndarray, Tensor, Tensor]]  # sample numbers, logits, labels


@dataclass(frozen=True)
class Scores:
    """`cases` weighs each image or pixel alike, `units` each independent unit."""

    metrics: dict[str, float | None]
    watched_loss: float  # what SEN goes by
    cases: Classes
    units: Classes


@dataclass(frozen=True)
class Judged:
    """Cases as a finished model answers them. Arrays have an entry per case."""

    scores: Scores
    tally: Tally
    probabilities: np.ndarray  # in segmentation, of the most likely pixel
    unfamiliar: np.ndarray
    band: Band  # that decided them, which a shift widens
    shift: Shift | None
    plain: Tally  # had there been no test of a shift

    @property
    def decisions(self) -> np.ndarray:
        return np.where(self.unfamiliar, "undecided", self.band.choose(self.probabilities))
