"""What a model's outputs on a split are summed up as."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from pnpscale.band import Band
from pnpscale.band.certificate import ClassScores
from pnpscale.band.metrics import Tally
from pnpscale.band.shift import Shift
from pnpscale.system import ranks

Classes = tuple[ClassScores, ...]  # negatives, positives
Answers = Iterable[tuple[np.ndarray, Tensor, Tensor]]  # sample numbers, logits, labels


SLAB = 2**22  # of each case's logits that are worked on at once, since a scan has too many


def slabs(logits: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """As cases × logits."""
    return zip(*(each.reshape(len(each), -1).split(SLAB, 1) for each in (logits, labels)), strict=True)


@dataclass
class Sums:
    """What is kept of some cases' outputs. Those of other ranks or tasks can be joined to it."""

    rows: dict[str, list[np.ndarray]] = field(default_factory=dict)  # one per case, in the order of `places`
    totals: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, **rows: Any) -> None:
        for name, own in rows.items():
            self.rows.setdefault(name, []).append(
                own.cpu().numpy().copy() if isinstance(own, Tensor) else own
            )

    def total(self, **arrays: np.ndarray) -> None:
        self.totals |= {name: own + self.totals.get(name, 0) for name, own in arrays.items()}

    def join(self, other: "Sums") -> None:
        self.add(**{name: np.concatenate(parts) for name, parts in other.rows.items()})
        self.total(**other.totals)

    def over_ranks(self) -> "Sums":
        everything = Sums()
        for own in ranks.gather(self):
            everything.join(own)
        return everything

    def table(self, name: str, *shape: int) -> np.ndarray:
        """In the order of the cases. `shape` is that of a row."""
        if "places" not in self.rows:
            return np.zeros((0, *shape), int)
        return np.concatenate(self.rows[name])[np.concatenate(self.rows["places"]).argsort()]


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
