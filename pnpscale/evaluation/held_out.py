"""Running a model over packed cases, without training. All ranks make the same calls."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pnpscale.band import Band
from pnpscale.data.batches import Batch, evaluation_batches
from pnpscale.data.dataset import labels_of
from pnpscale.data.order import nth_part
from pnpscale.data.reader import SplitReader
from pnpscale.data.subset import Subset
from pnpscale.decode.labels import Label
from pnpscale.evaluation.judging import judged, judging_sums
from pnpscale.inputs.base import Change
from pnpscale.inputs.combined import Inputs
from pnpscale.inputs.occlusion import falls_of
from pnpscale.model.memory import scoring_bytes, training_bytes, utility_bytes
from pnpscale.model.operator import Operator, Outputs
from pnpscale.model.safeguards import Safeguards, views_of
from pnpscale.objectives.supervised import Supervised
from pnpscale.sen.utility import Utilities, measure_utilities, silenced
from pnpscale.system import ranks
from pnpscale.tasks.base import Answering, Task
from pnpscale.tasks.scores import Answers, Judged, Scores, Sums

REFERENCE_CASES = 1024  # of each class
REPORT_WINDOWS = 4


class HeldOut:
    def __init__(
        self,
        readers: Mapping[str, SplitReader | Subset],
        task: Task,
        inputs: Inputs,
        batch_size: int,
        trained_in: int | None = None,
    ) -> None:
        """`readers` are by split. Given training's bytes per value, passes keep within its memory."""
        self.splits, self.readers, self.task = list(readers), list(readers.values()), task
        self._batch_size, self._trained_in = batch_size, trained_in
        self.inputs = inputs
        self.folds: np.ndarray | None = None  # for each case, the ensemble's model that has not seen it
        index = np.concatenate([reader.index[["label", "group"]] for reader in self.readers])
        self.labels, self.groups = index["label"], index["group"]
        self.sparing = False  # others have scored these cases, and only a few are to pass here
        self._question: int | None = None  # if it is one of several
        self._whole: HeldOut  # that it is then a view of
        self._kept: dict[tuple[int, bytes, bool], Outputs] = {}

    def by_question(self) -> list["HeldOut"]:
        """The same cases as if each question were the only one. They keep passes of one model."""
        if self.task.questions == 1:
            return [self]
        labels = np.concatenate([labels_of(reader.index) for reader in self.readers])
        shared = self._kept.copy()
        each = [copy.copy(self) for _ in range(self.task.questions)]
        for question, own in enumerate(each):
            own._question, own.labels, own._whole, own._kept = question, labels[:, question], self, shared
        return each

    def __len__(self) -> int:
        return len(self.labels)

    def sources(self) -> list[str]:
        return [source for reader in self.readers for source in reader.sources()]

    def numbers(self) -> list[int]:
        """Of the cases in their pack, counted through all splits."""
        each = zip(self.splits, cast(list[Subset], self.readers), strict=True)
        return np.concatenate([own.dataset.numbers(split)[own.samples] for split, own in each]).tolist()

    def spaced(self, most: int, among: np.ndarray | None = None) -> np.ndarray:
        """The numbers of at most so many cases. Packing has shuffled them."""
        numbers = np.arange(len(self)) if among is None else np.flatnonzero(among)
        return numbers[np.linspace(0, len(numbers) - 1, min(most, len(numbers))).round().astype(np.int64)]

    @property
    def answering(self) -> Answering:
        return cast(Answering, self.task)

    def score(self, model: Operator, final: bool = False, joint: bool = False) -> Scores:
        """`final` scores are fit for a band: they take masks whole, and at their files' size."""
        if self.task.questions > 1 and self._question is None:
            return Scores.mean([each.score(model) for each in self.by_question()])
        everything = np.arange(len(self))
        outputs: Answers = (
            (places, own.logits[:, 0], labels)
            for places, own, labels in self.outputs(model, everything, traits=False, patches=not final)
        )
        sums = Sums()
        for places, logits, labels in self._as_written(everything, outputs) if final else outputs:
            if len(places):
                self.answering.sum_up(sums, logits[: len(places)], labels[: len(places)], final)
                sums.add(places=places)
        return self.answering.scores(sums.over_ranks(), self.labels, self.groups, final, joint)

    def judging_sums(
        self,
        model: Operator,
        safeguards: Safeguards,
        samples: np.ndarray | None = None,
        change: Change | None = None,
        lesions: bool = False,
    ) -> Sums:
        samples = np.arange(len(self)) if samples is None else samples
        outputs, plan = self.outputs(model, samples, change), self.inputs.preprocessing.volume
        spacing = (plan.spacing if plan else []) if lesions and self.task.pixels else None
        return judging_sums(
            self.answering, safeguards, outputs, partial(self._as_written, samples), spacing
        ).over_ranks()

    def judge(
        self,
        model: Operator,
        safeguards: Safeguards,
        samples: np.ndarray | None = None,
        change: Change | None = None,
    ) -> Judged:
        return self.judged(self.judging_sums(model, safeguards, samples, change), safeguards, samples)

    def judged(self, sums: Sums, safeguards: Safeguards, samples: np.ndarray | None = None) -> Judged:
        labels, groups = (each if samples is None else each[samples] for each in (self.labels, self.groups))
        return judged(sums, self.answering.scores(sums, labels, groups, True, False), safeguards, groups)

    def views(self, model: Operator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The views, labels and groups of some cases of each class."""
        by_label = [self.spaced(REFERENCE_CASES, among=self.labels == label) for label in Label]
        samples = np.sort(np.concatenate(by_label))
        own = [(places, views_of(each)[: len(places)]) for places, each, _ in self.outputs(model, samples)]
        places, views = map(np.concatenate, zip(*itertools.chain(*ranks.gather(own)), strict=True))
        return views[places.argsort()], self.labels[samples], self.groups[samples]

    def traits(self, model: Operator, most: int) -> Tensor:
        return self.collect(model, self.spaced(min(most, self.inputs[0].most_traits)), "traits")[0]

    def collect(
        self,
        model: Operator,
        samples: np.ndarray,
        *names: str,
        change: Change | None = None,
        traits: bool | None = None,
    ) -> list[Tensor]:
        """Some of the model's `Outputs` from one pass, each with a row per sample."""
        tables: dict[str, Tensor] = {}
        for places, outputs, _ in self.outputs(
            model, samples, change, "traits" in names if traits is None else traits
        ):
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
        model = model.members[0]
        scorer = self.task.scorer(model, self.inputs)

        def batches() -> Iterator[Batch]:
            samples = self.spaced(-(-most // scorer.passes))
            for _, batch in self._batches(
                model, samples, utility_bytes(model.architecture, model.recompute), True
            ):
                if foreground:
                    with torch.no_grad():
                        below, above = foreground.sides(scorer(batch, False).logits[:, 0])
                    labels = batch["labels"]
                    batch["labels"] = (~(below | above)).to(labels).where(labels != Label.IGNORE, labels)
                yield from scorer.pieces(batch)

        return measure_utilities(model, batches(), lambda_bg, Supervised(type(self.task).losses).loss)

    def inspect(
        self, model: Operator, samples: np.ndarray, with_maps: bool
    ) -> dict[int, dict[str, np.ndarray]]:
        """A few cases by their numbers: their part of a `Batch`, and their probabilities."""
        own, scorer, question = {}, self.task.scorer(model, self.inputs), self._question or 0
        for places, batch in self._batches(model, samples, most=1):
            labels, images = self._asked(batch.pop("labels")), self.inputs[0]
            with torch.no_grad():
                logits, maps = scorer(batch).logits[:, question], []
                if with_maps and images.has_maps and not self.task.pixels:
                    # With their numbers, the cache would answer for the altered copies.
                    plain = {name: batch[name] for name in batch if name != "cases"}
                    falls = falls_of(lambda copies: scorer(copies, False).logits, plain, self._batch_size)
                    maps = images.explained(falls, plain, REPORT_WINDOWS)
            for number in samples[places].tolist():
                case = images.excerpt(
                    {name: each[0] for name, each in (batch | {"labels": labels, "logits": logits}).items()}
                )
                case["probabilities"] = case.pop("logits").double().sigmoid()
                own[number] = {name: tensor.cpu().numpy() for name, tensor in case.items()}
                own[number] |= {"map_picture": maps[question]["map_picture"]} if maps else {}
        return {number: arrays for part in ranks.gather(own) for number, arrays in part.items()}

    @torch.no_grad()
    def outputs(
        self,
        model: Operator,
        samples: np.ndarray,
        change: Change | None = None,
        traits: bool = True,
        patches: bool = False,
    ) -> Iterator[tuple[np.ndarray, Outputs, Tensor]]:
        """This rank's places in `samples`, with their outputs and labels."""
        if self._question is not None and not self.task.pixels:  # masks are too large to keep
            places = np.arange(len(samples))[nth_part(len(samples), ranks.rank(), ranks.count())]
            rows = (table[places].to(model.device) for table in self._shared(model, samples, change, traits))
            yield (
                places,
                Outputs(*rows).of(self._question),
                torch.from_numpy(self.labels[samples[places]]).to(model.device),
            )
            return
        scorer = self.task.scorer(model, self.inputs)
        for places, batch in self._batches(model, samples, patches=patches):
            if change and len(places):  # what is cached for these cases no longer holds
                batch = change({name: batch[name] for name in batch if name != "cases"}, samples[places])
            outputs = scorer(batch, traits)
            yield (
                places,
                outputs if self._question is None else outputs.of(self._question),
                self._asked(batch["labels"]),
            )

    def _asked(self, labels: Tensor) -> Tensor:
        return labels if self._question is None else labels[:, self._question]

    def _shared(self, model: Operator, samples: np.ndarray, change: Change | None, traits: bool) -> Outputs:
        """For all questions at once. Unchanged cases pass only once, whichever of them are asked for."""
        passing = samples if change or self.sparing else np.arange(len(self))
        keys = [(id(change), passing.tobytes(), own) for own in (True, traits)]
        if (key := next((each for each in keys if each in self._kept), keys[1])) not in self._kept:
            self._kept[key] = Outputs(
                *self._whole.collect(model, passing, *Outputs._fields, change=change, traits=traits)
            )
        return Outputs(*(table[passing.searchsorted(samples)] for table in self._kept[key]))

    def _as_written(self, samples: np.ndarray, outputs: Answers) -> Answers:
        firsts = np.cumsum([0, *map(len, self.readers)])
        for places, logits, labels in filter(lambda batch: len(batch[0]), outputs):
            split = firsts.searchsorted(samples[places[0]], "right") - 1  # a batch lies within one
            for part, own, truth in self.answering.as_written(
                logits, labels, self.readers[split], samples[places] - firsts[split], self._question or 0
            ):
                yield places[part], own, truth

    def _batches(
        self,
        model: Operator,
        samples: np.ndarray,
        sample_bytes: int = 0,
        patches: bool = False,
        most: int = 0,
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """`samples` ascend, and count through the splits. `sample_bytes` are for more than scoring."""
        architecture, at_once = model.architecture, most or self._batch_size
        if self._trained_in:
            room = at_once * training_bytes(architecture, self._trained_in, model.recompute)
            each = max(sample_bytes, scoring_bytes(architecture, self.inputs.preprocessing.shape))
            at_once = min(max(room // each, 1), at_once)
        first = 0
        for reader in self.readers:
            for numbers, batch in evaluation_batches(
                reader,
                samples[(samples >= first) & (samples < first + len(reader))] - first,
                batch_size=at_once,
                rank=ranks.rank(),
                ranks=ranks.count(),
                device=model.device,
                patches=patches,
            ):
                if self.folds is not None:
                    batch["folds"] = torch.from_numpy(
                        np.resize(self.folds[numbers + first], len(batch["labels"]))
                    ).to(model.device)
                yield samples.searchsorted(numbers + first), self.inputs.scaled(batch)
            first += len(reader)
