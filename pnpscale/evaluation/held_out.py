"""Running a model over packed cases, without training. All ranks make the same calls."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pnpscale import ranks
from pnpscale.band import Band
from pnpscale.band.metrics import Tally
from pnpscale.band.shift import Shift, count_below
from pnpscale.data.batches import Batch, evaluation_batches
from pnpscale.data.dataset import Label
from pnpscale.data.reader import SplitReader
from pnpscale.data.subset import Subset
from pnpscale.evaluation.scoring import Answers, Scores, score_images, score_pixels
from pnpscale.model.bundle import Safeguards
from pnpscale.model.memory import scoring_bytes, training_bytes, utility_bytes
from pnpscale.model.operator import Operator, Outputs, model_inputs
from pnpscale.model.tiles import at_size, tiled_outputs, windows
from pnpscale.model.traits import views_of
from pnpscale.sen.utility import Utilities, measure_utilities, silenced

Change = Callable[[Batch, np.ndarray], Batch]  # alters cases, given their numbers
REFERENCE_CASES = 1024  # of each class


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

    def score(self, model: Operator, final: bool = False, joint: bool = False) -> Scores:
        """`final` scores are fit for a band, and take masks at their files' size."""
        everything = np.arange(len(self))
        outputs = ((places, own.logits, labels) for places, own, labels in self.outputs(model, everything))
        return self._scored(
            self._as_written(outputs, everything) if final else outputs, everything, final, joint
        )

    def judge(
        self,
        model: Operator,
        safeguards: Safeguards,
        samples: np.ndarray | None = None,
        change: Change | None = None,
    ) -> Judged:
        """As `predict` would answer them in one batch."""
        samples = np.arange(len(self)) if samples is None else samples
        band, reference = safeguards.band, safeguards.reference
        cautious = reference.band_under(Shift(0, 0, gross=False), band) if reference else band
        # For the plain and the cautious band: cases × labels × (below it, above it, all, from 0.5 up).
        counts = torch.zeros(2, len(samples), 3, 4, dtype=torch.int64, device=model.device)
        highest, strange = torch.zeros(2, len(samples), device=model.device)
        below_edges = np.zeros(reference.edges.shape if reference else 1, np.int64)

        def inspected() -> Answers:
            for places, (logits, _, traits), labels in self.outputs(model, samples, change):
                strange[places] = safeguards.unfamiliar(traits)[: len(places)].float()
                if reference:
                    below_edges[:] += count_below(reference.edges, views_of(logits, traits)[: len(places)])
                yield places, logits, labels

        def counted() -> Answers:
            for places, logits, labels in self._as_written(inspected(), samples):
                flat, truth = (each.reshape(len(each), -1)[: len(places)] for each in (logits, labels))
                highest[places] = flat.amax(1)
                counts[:, places] = torch.stack([_counts(each, flat, truth) for each in (band, cautious)])
                yield places, logits, labels

        scores = self._scored(counted(), samples, with_bins=True, joint=False)
        below_all = ranks.total(torch.from_numpy(below_edges)).numpy()
        shift = reference.shift_of(below_all, len(samples)) if reference else None
        unfamiliar, (plain, careful) = ranks.total(strange).numpy() > 0, ranks.total(counts).numpy()
        withheld, groups = unfamiliar | bool(shift and shift.gross), self.groups[samples]
        return Judged(
            scores,
            _tally(careful if shift else plain, withheld, groups),
            ranks.total(highest).double().sigmoid().numpy(),
            unfamiliar,
            reference.band_under(shift, band) if reference else band,
            shift,
            _tally(plain, unfamiliar, groups),
        )

    def views(self, model: Operator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The views, labels and groups of some cases of each class."""
        by_label = [self.spaced(REFERENCE_CASES, among=self.labels == label) for label in Label]
        samples = np.sort(np.concatenate(by_label))
        own = [
            (places, views_of(logits, traits)[: len(places)])
            for places, (logits, _, traits), _ in self.outputs(model, samples)
        ]
        places, views = map(np.concatenate, zip(*itertools.chain(*ranks.gather(own)), strict=True))
        return views[places.argsort()], self.labels[samples], self.groups[samples]

    def traits(self, model: Operator, most: int) -> Tensor:
        return self.collect(model, self.spaced(most), "traits")[0]

    def collect(
        self, model: Operator, samples: np.ndarray, *names: str, change: Change | None = None
    ) -> list[Tensor]:
        """Some of the model's `Outputs` from one pass, each with a row per sample."""
        tables: dict[str, Tensor] = {}
        for places, outputs, _ in self.outputs(model, samples, change):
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
        self, model: Operator, samples: np.ndarray, change: Change | None = None
    ) -> Iterator[tuple[np.ndarray, Outputs, Tensor]]:
        """This rank's places in `samples`, with their outputs and labels."""
        for places, batch in self._batches(model, samples):
            changed = change(batch, samples[places]) if change and len(places) else batch
            yield places, tiled_outputs(model, self._inputs(model, changed)), batch["labels"]

    def _as_written(self, outputs: Answers, samples: np.ndarray) -> Answers:
        """Masks one at a time, at their files' size."""
        if self.task != "segment":
            yield from outputs
            return
        firsts = np.cumsum([0, *map(len, self._readers)])
        for places, logits, _ in filter(lambda batch: len(batch[0]), outputs):
            split = firsts.searchsorted(samples[places[0]], "right") - 1  # a batch lies within one
            truths = self._readers[split].truths(samples[places] - firsts[split])
            for at, truth in enumerate(truths):
                mask = torch.from_numpy(truth).to(logits.device)
                yield places[at : at + 1], at_size(logits[at], truth.shape)[None], mask[None]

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


def _counts(band: Band, logits: Tensor, labels: Tensor) -> Tensor:
    below, above = band.sides(logits)
    classes = [labels == label for label in (Label.NOT_P, Label.P, Label.AMBIGUOUS)]
    counts = [(own & kind).sum(1) for own in classes for kind in (below, above, own, logits >= 0)]
    return torch.stack(counts, 1).unflatten(1, (len(classes), -1))


def _tally(counts: np.ndarray, withheld: np.ndarray, groups: np.ndarray) -> Tally:
    below, above, everything, found = np.moveaxis(counts, -1, 0)
    below, above = (side * ~withheld[:, None] for side in (below, above))
    return Tally(np.stack([below, everything - below - above, above], -1), found[:, :2], groups)
