"""What every task provides. The defaults here are those of a task that learns from labels."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pnpscale.band import Band
from pnpscale.band.metrics import Estimate, Tally
from pnpscale.config.band import BandConfig
from pnpscale.config.train import TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset
from pnpscale.data.reader import Arrays, SplitReader
from pnpscale.data.subset import Subset
from pnpscale.decode.labels import Label
from pnpscale.inputs.combined import Inputs
from pnpscale.model.architecture import Architecture, Head, Tokenizer
from pnpscale.model.operator import Operator
from pnpscale.objectives.band import BandLoss
from pnpscale.objectives.objective import Objective
from pnpscale.objectives.supervised import Losses, Supervised
from pnpscale.system.errors import UserError
from pnpscale.tasks.scorers import Scorer
from pnpscale.tasks.scores import Judged, Scores, Sums

# A batch, its random numbers, and the tokenizers that it is made for, to a batch that is ready for the model.
View = Callable[[Batch, Draws, Mapping[str, Tokenizer]], Batch]


@dataclass(frozen=True)
class Task(Head):
    """It is stored with a model as its dataclass fields."""

    name: str = ""
    questions: int = 1

    labelled: ClassVar = True  # it ends with a certified band, and otherwise with features to start from
    pixels: ClassVar = False  # it answers for each of them
    activity: ClassVar[str]
    losses: ClassVar[Losses]
    batch_size: ClassVar = 64
    # By optimizer: the peak learning rate, and the samples seen for each unit of √N.
    recipes: ClassVar[dict[str, tuple[float, int]]]

    @classmethod
    def configured(cls, config: TrainConfig, tokenizers: Mapping[str, Tokenizer]) -> "Task":
        return cls()

    @property
    def ungated(self) -> dict[str, tuple[int, ...]]:
        return {"bias": (self.questions,)}

    def reader(self, dataset: Dataset, split: str, inputs: Inputs) -> SplitReader:
        return SplitReader(dataset, split, inputs)

    def check(self, config: TrainConfig, dataset: Dataset) -> None:
        """Refuse what cannot be trained."""
        counts = dataset.splits["train"].labels
        if not sum(counts[: Label.IGNORE]):
            raise UserError(f"{dataset.root} has no labels. Pack it with positive=, or run pretrain on it.")
        if self.questions > 1 and (config.loss.kind == "band" or config.loss.regions):
            raise UserError("loss.kind=band and loss.regions take a single question.")
        if self.questions == 1 and not all(self.class_shares(counts)):
            raise UserError(
                f"The training split of {dataset.root} has {counts[Label.P]} P and {counts[Label.NOT_P]} "
                "not-P samples. Check positive= and pack it again."
            )

    def repeats(self, config: TrainConfig, counts: list[int]) -> list[int]:
        """How often an epoch shows a sample of each `Label`."""
        return [1] * len(Label)

    def class_shares(self, shown: list[int]) -> list[float]:
        """The parts of a batch that hold not-P and P."""
        return [shown[label] / sum(shown) for label in (Label.NOT_P, Label.P)]

    def prior_shift(self, config: TrainConfig, counts: list[int]) -> float:
        repeats = self.repeats(config, counts)
        return math.log(repeats[Label.P] / repeats[Label.NOT_P])

    def objective(
        self,
        config: TrainConfig,
        counts: list[int],
        steps: range,
        batch_size: int,
        state: dict[str, list[float]],
    ) -> Objective:
        """`steps` are those still to come."""
        losses, shift = type(self).losses, self.prior_shift(config, counts)
        if config.loss.kind != "band":
            return Supervised(losses, shift, config.loss.regions)
        shown = [count * times for count, times in zip(counts, self.repeats(config, counts), strict=True)]
        return BandLoss(losses, config, shift, self.class_shares(shown), state)

    def training_batch(self, view: View, model: Architecture, batch: Batch, draws: Draws) -> Batch:
        return view(batch, draws, model.tokenizers)

    @property
    def views(self) -> tuple[float, int]:
        """How many passes a training case costs the model, and its teacher."""
        return 1, 0

    def scorer(self, model: Operator, inputs: Inputs) -> Scorer:
        return Scorer(model, inputs)


@dataclass(frozen=True)
class Answering(Task):
    """A task whose model answers P, not-P or undecided."""

    measure: ClassVar[str]  # the headline figure
    error_name: ClassVar[str]
    changed_cases: ClassVar[int]  # on which a report tries each change
    folders: ClassVar[dict[str, str]] = {}  # that `predict` writes, with the field of a prediction for each

    @abstractmethod
    def sum_up(self, sums: Sums, logits: Tensor, labels: Tensor, final: bool) -> None:
        """Add what `scores` needs of some cases."""

    @abstractmethod
    def scores(
        self, sums: Sums, labels: np.ndarray, groups: np.ndarray, final: bool, joint: bool
    ) -> Scores: ...

    def as_written(
        self, logits: Tensor, labels: Tensor, reader: Subset | SplitReader, samples: np.ndarray, question: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Parts of a batch, with their logits as `predict` would give them and the labels to match."""
        yield slice(None), logits, labels

    def limits(
        self, config: BandConfig, prices: dict[str, list[float]], calibration_units: int
    ) -> BandConfig:
        """With a default ε, given what each would leave undecided on validation."""
        return config

    @abstractmethod
    def headline(self, probabilities: np.ndarray, tally: Tally) -> dict[str, Estimate | None]: ...

    @abstractmethod
    def influence(self, probabilities: np.ndarray, tally: Tally) -> tuple[float, np.ndarray]:
        """The headline figure, and each case's share in its error."""

    @abstractmethod
    def errors(self, judged: Judged) -> np.ndarray:
        """What studies compare. NaN where a case has no label."""

    def columns(self, judged: Judged) -> dict[str, list[float]]:
        """More about each case, for cases.csv."""
        return {}

    @abstractmethod
    def worst(self, judged: Judged, labels: np.ndarray) -> dict[str, np.ndarray]:
        """How much each case deserves to be shown among the `errors` and the `undecided`."""

    @abstractmethod
    def example(self, judged: Judged, number: int, case: Arrays) -> tuple[str, Arrays]:
        """A caption, and what is to be drawn on the case."""

    @abstractmethod
    def answer(
        self, logits: np.ndarray, shape: tuple[int, ...], band: Band, device: torch.device
    ) -> tuple[float, dict[str, Any]]:
        """From one case's logits, the one that decides it, and further fields of its prediction."""
