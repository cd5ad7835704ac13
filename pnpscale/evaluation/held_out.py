"""Running a model over packed cases, without training. All ranks make the same calls."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pnpscale import ranks
from pnpscale.band import Band
from pnpscale.band.metrics import Tally
from pnpscale.data.batches import Batch, evaluation_batches
from pnpscale.data.dataset import Label
from pnpscale.data.reader import SplitReader
from pnpscale.data.subset import Subset
from pnpscale.evaluation.scoring import Answers, Scores, score_images, score_pixels
from pnpscale.model.familiarity import Familiarity
from pnpscale.model.memory import scoring_bytes, training_bytes, utility_bytes
from pnpscale.model.operator import Operator, Outputs, model_inputs
from pnpscale.model.tiles import tiled_outputs, windows
from pnpscale.sen.utility import Utilities, measure_utilities, silenced

Shift = Callable[[Batch, np.ndarray], Batch]  # changes cases, given their numbers


@dataclass(frozen=True)
class Judged:
    """Cases as a finished model answers them. Arrays have an entry per case."""

    scores: Scores
    tally: Tally
    probabilities: np.ndarray  # in segmentation, of the most likely pixel
    strangeness: np.ndarray

    def decisions(self, band: Band) -> np.ndarray:
        return np.where(self.strangeness > 1, "undecided", band.choose(self.probabilities))

    def errors(self, task: str) -> np.ndarray:
        """What studies compare: 1 − Dice, or the Brier score. NaN where a case has no label."""
        counts = self.tally.zones.sum(2)
        targets = (counts[:, 1] + counts[:, 2] / 2) / np.where(counts.any(1), counts.sum(1), np.nan)
        return 1 - self.tally.dice if task == "segment" else np.square(self.probabilities - targets)


class HeldOut:
    def __init__(
        self,
        readers: Mapping[str, SplitReader | Subset],
        task: str,
        batch_size: int,
        trained_in: int | None = None,
    ) -> None:
        """`readers` are by split. Given training's bytes per value, passes keep within its memory."""
        self.splits, self._readers, self.task = list(readers), list(readers.values()), task
        self._batch_size, self._trained_in = batch_size, trained_in
        self.preprocessing = self._readers[0].preprocessing
        index = np.concatenate([reader.index[["label", "group"]] for reader in self._readers])
        self.labels, self.groups = index["label"], index["group"]

    def __len__(self) -> int:
        return len(self.labels)

    def sources(self) -> list[str]:
        return [source for reader in self._readers for source in reader.sources()]

    def spaced(self, most: int, among: np.ndarray | None = None) -> np.ndarray:
        """The numbers of at most so many cases. Packing has shuffled them."""
        numbers = np.arange(len(self)) if among is None else np.flatnonzero(among)
        return numbers[np.linspace(0, len(numbers) - 1, min(most, len(numbers))).round().astype(np.int64)]

    def score(self, model: Operator, with_bins: bool = False, joint: bool = False) -> Scores:
        everything = np.arange(len(self))
        outputs = ((places, own.logits, labels) for places, own, labels in self.outputs(model, everything))
        return self._scored(outputs, everything, with_bins, joint)

    def judge(
        self,
        model: Operator,
        band: Band,
        familiarity: Familiarity | None,
        samples: np.ndarray | None = None,
        shift: Shift | None = None,
    ) -> Judged:
        samples = np.arange(len(self)) if samples is None else samples
        rows = torch.zeros(len(samples), 14, dtype=torch.float64, device=model.device)

        def noted() -> Answers:
            for places, (logits, _, traits), labels in self.outputs(model, samples, shift):
                strangeness = familiarity.strangeness(traits) if familiarity else traits[:, 0] * 0
                rows[places] = _rows(band, logits, labels, strangeness)[: len(places)]
                yield places, logits, labels

        scores = self._scored(noted(), samples, with_bins=True, joint=False)
        table = ranks.total(rows).numpy()
        tally = Tally(table[:, :9].reshape(-1, 3, 3), table[:, 9:11], self.groups[samples])
        return Judged(scores, tally, table[:, 12], table[:, 13])

    def traits(self, model: Operator, most: int) -> Tensor:
        return self.collect(model, self.spaced(most), "traits")[0]

    def collect(
        self, model: Operator, samples: np.ndarray, *names: str, shift: Shift | None = None
    ) -> list[Tensor]:
        """Some of the model's `Outputs` from one pass, each with a row per sample."""
        tables: dict[str, Tensor] = {}
        for places, outputs, _ in self.outputs(model, samples, shift):
            for name in names:
                own = getattr(outputs, name)
                if name not in tables:
                    tables[name] = torch.zeros(len(samples), own.shape[1])
                tables[name][places] = own[: len(places)].cpu()
        return [ranks.total(tables[name]) for name in names]

    def loss_without(self, model: Operator, groups: Mapping[str, list[int]]) -> float:
        with silenced(model, groups):
            return self.score(model).watched_loss

    def utilities(
        self, model: Operator, most: int, lambda_bg: float, foreground: Band | None = None
    ) -> dict[str, Utilities]:
        """Given a band, the foreground is what it leaves undecided."""
        tiles = windows(self.preprocessing.size, model.architecture.size) if self.task == "segment" else []

        def batches() -> Iterator[Batch]:
            samples = self.spaced(-(-most // max(len(tiles), 1)))
            for _, cases in self._batches(model, samples, utility_bytes(model.architecture, model.recompute)):
                batch = self._inputs(model, cases)
                if foreground:
                    with torch.no_grad():
                        below, above = foreground.sides(tiled_outputs(model, batch).logits)
                    undecided = (~(below | above)).to(cases["labels"])
                    batch["labels"] = undecided.where(cases["labels"] != Label.IGNORE, cases["labels"])
                yield from [{name: tensor[tile] for name, tensor in batch.items()} for tile in tiles] or [
                    batch
                ]

        return measure_utilities(model, batches(), lambda_bg)

    def inspect(self, model: Operator, samples: np.ndarray) -> dict[int, dict[str, np.ndarray]]:
        """A few cases by their numbers: their part of a `Batch`, and their probabilities."""
        own = {}
        for places, batch in self._batches(model, samples):
            with torch.no_grad():
                batch["probabilities"] = (
                    tiled_outputs(model, self._inputs(model, batch)).logits.double().sigmoid()
                )
            for at, number in enumerate(samples[places].tolist()):
                own[number] = {name: tensor[at].cpu().numpy() for name, tensor in batch.items()}
        return {number: arrays for part in ranks.gather(own) for number, arrays in part.items()}

    @torch.no_grad()
    def outputs(
        self, model: Operator, samples: np.ndarray, shift: Shift | None = None
    ) -> Iterator[tuple[np.ndarray, Outputs, Tensor]]:
        """This rank's places in `samples`, with their outputs and labels."""
        for places, batch in self._batches(model, samples):
            shifted = shift(batch, samples[places]) if shift and len(places) else batch
            yield places, tiled_outputs(model, self._inputs(model, shifted)), batch["labels"]

    def _scored(self, outputs: Answers, samples: np.ndarray, with_bins: bool, joint: bool) -> Scores:
        labels, groups = self.labels[samples], self.groups[samples]
        if self.task == "segment":
            return score_pixels(outputs, labels, groups, with_bins, joint)
        return score_images(outputs, labels, groups, joint)

    def _inputs(self, model: Operator, batch: Batch) -> Batch:
        return model_inputs(batch, self.preprocessing, model.dtype)

    def _batches(
        self, model: Operator, samples: np.ndarray, sample_bytes: int = 0
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """`samples` ascend, and count through the splits. `sample_bytes` are for more than scoring."""
        architecture, at_once = model.architecture, self._batch_size
        if self._trained_in:
            room = at_once * training_bytes(architecture, self._trained_in, model.recompute)
            each = max(sample_bytes, scoring_bytes(architecture, self.preprocessing.size))
            at_once = min(max(room // each, 1), at_once)
        first = 0
        for reader in self._readers:
            for numbers, batch in evaluation_batches(
                reader,
                samples[(samples >= first) & (samples < first + len(reader))] - first,
                batch_size=at_once,
                rank=ranks.rank(),
                ranks=ranks.count(),
                device=model.device,
            ):
                yield samples.searchsorted(numbers + first), batch
            first += len(reader)


def _rows(band: Band, logits: Tensor, labels: Tensor, strangeness: Tensor) -> Tensor:
    """Per case: 3 labels × 3 decisions, each label's count at 0.5 or above, probability, strangeness."""
    logits, labels = logits.reshape(len(logits), -1), labels.reshape(len(logits), -1)
    below, above = (side & ~(strangeness[:, None] > 1) for side in band.sides(logits))
    decisions, found = (below, ~(below | above), above), logits >= 0
    classes = [labels == label for label in (Label.NOT_P, Label.P, Label.AMBIGUOUS)]
    counts = [(members & decision).sum(1) for members in classes for decision in decisions]
    counts += [(members & found).sum(1) for members in classes]
    return torch.column_stack([*counts, logits.amax(1).double().sigmoid(), strangeness.double()])
