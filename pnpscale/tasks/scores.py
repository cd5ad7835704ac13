"""What a model's outputs on a split are summed up as."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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

    @classmethod
    def mean(cls, questions: Sequence["Scores"]) -> "Scores":
        metrics = mean_metrics([each.metrics for each in questions], list(questions[0].metrics))
        return cls(metrics, float(np.mean([each.watched_loss for each in questions])), (), ())


def mean_metrics(questions: Sequence[Mapping[str, Any]], names: Iterable[str]) -> dict[str, float | None]:
    """Over the questions for which each is known."""
    known = {
        name: [own[name] for own in questions if own[name] is not None]
        for name in names
        if name in questions[0]
    }
    return {name: float(np.mean(values)) if values else None for name, values in known.items()}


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
