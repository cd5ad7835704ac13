"""`predict` and `evaluate` as tasks. Each runs what one process runs, on some of the cases."""

import io
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from pnpscale.config.deploy import PredictConfig
from pnpscale.config.paths import for_workers
from pnpscale.data.dataset import Dataset
from pnpscale.data.identity import stored_keys
from pnpscale.data.reader import SplitReader
from pnpscale.data.subset import Subset
from pnpscale.deploy.description import find_manifest
from pnpscale.deploy.predictor import WINDOWS, Asked, Prediction, Predictor, Scored, named_apart
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.inputs.base import Case
from pnpscale.system.devices import full_precision
from pnpscale.system.spool import Place, Spool
from pnpscale.system.storage import locate
from pnpscale.system.workers import Workers
from pnpscale.tasks.scores import Sums

TASK_PIXELS, MOST_CASES, LEAST_TASKS, KEYS_AT_ONCE = 2**24, 4096, 16, 2**14
Finish = Callable[[Prediction], Prediction]  # writes an answer's masks


@dataclass(frozen=True)
class SavedModel:
    location: str
    device: str
    version: str  # so that no rerun takes over another model's work

    @classmethod
    def at(cls, location: str, device: str) -> "SavedModel":
        return cls(for_workers(location), device, repr(find_manifest(locate(location))[1]))

    @lru_cache(maxsize=1)  # noqa: B019 - a worker keeps it between tasks
    def predictor(self) -> Predictor:
        return Predictor(self.location, self.device)


def cases_in_a_task(predictor: Predictor, count: int, passes: int = 1) -> int:
    """Whole batches, so that scores round as they do in one process. `count` is 0 if it is unknown."""
    wanted = min(
        TASK_PIXELS // predictor.bundle.cost // passes,
        count // LEAST_TASKS if count else MOST_CASES,
        MOST_CASES,
    )
    return max(wanted // predictor.at_once, 1) * predictor.at_once


def spread_answers(
    predictor: Predictor,
    model: SavedModel,
    workers: Workers,
    inputs: Any,
    config: PredictConfig,
    finish_for: Callable[[list[Scored]], Finish],
) -> Iterator[Prediction]:
    """Scoring comes first, since the test of a shift needs all cases before any is answered."""
    size = cases_in_a_task(predictor, operator.length_hint(inputs), 1 + config.explain * WINDOWS**2)
    tasks = itertools.batched(predictor.cases(inputs, config.decimal), size)
    cases, logits, counts = list[Scored](), [], predictor.no_counts()
    for own, own_counts, place in workers.map(partial(_score, model, config.explain), tasks, "Scoring"):
        cases, counts = operator.iadd(cases, own), list(map(np.add, counts, own_counts))
        logits.append(place)
    parts = zip(map(list, itertools.batched(named_apart(cases), size)), logits, strict=True)
    answering = ((own, place, finish_for(own)) for own, place in parts)
    for answers in workers.map(
        partial(_answer, model, predictor.asked(cases, counts)), answering, "Answering"
    ):
        yield from answers


def _score(
    model: SavedModel, explain: bool, spool: Spool, cases: tuple[Case, ...]
) -> tuple[list[Scored], list[np.ndarray], Place]:
    scored, counts = model.predictor().score(iter(cases), logits := io.BytesIO(), explain)
    return scored, counts, spool.write(np.frombuffer(logits.getbuffer(), np.uint8))


def _answer(
    model: SavedModel, asked: list[Asked], spool: Spool, task: tuple[list[Scored], Place, Finish]
) -> list[Prediction]:
    cases, logits, finish = task
    return list(map(finish, model.predictor().answers(cases, asked, io.BytesIO(spool.read(logits).data))))


@dataclass(frozen=True)
class SavedData:
    location: str
    fingerprint: str

    @lru_cache(maxsize=1)  # noqa: B019
    def reader(self, model: SavedModel, split: str) -> SplitReader:
        bundle = model.predictor().bundle
        return bundle.task.reader(Dataset.open(self.location), split, bundle.inputs)


def spread_sums(
    predictor: Predictor, model: SavedModel, data: SavedData, workers: Workers, cases: HeldOut
) -> list[Sums]:
    """For each question, what `HeldOut.judging_sums` gives."""
    size, tasks, first = cases_in_a_task(predictor, len(cases)), [], 0
    for split, reader in zip(cases.splits, cases.readers, strict=True):
        assert isinstance(reader, Subset)
        tasks += [(split, reader.samples[at : at + size], first + at) for at in range(0, len(reader), size)]
        first += len(reader)
    totals = [Sums() for _ in predictor.bundle.each_question]
    for each in workers.map(partial(_sums, model, data), tasks, "Scoring"):
        for total, own in zip(totals, each, strict=True):
            total.join(own)
    return totals


def _sums(model: SavedModel, data: SavedData, _: Spool, task: tuple[str, np.ndarray, int]) -> list[Sums]:
    (split, samples, first), bundle = task, model.predictor().bundle
    left_out = np.ones(len(reader := data.reader(model, split)), bool)
    left_out[samples] = False
    cases = HeldOut({split: Subset(reader, left_out=left_out)}, bundle.task, bundle.inputs, bundle.batch_size)
    with torch.no_grad(), full_precision():
        pairs = zip(cases.by_question(), bundle.each_question, strict=True)
        each = [own.judging_sums(bundle.model, safeguards, lesions=True) for own, safeguards in pairs]
    for sums in each:
        sums.rows["places"] = [places + first for places in sums.rows["places"]]
    return each


def spread_keys(
    data: SavedData, workers: Workers, dataset: Dataset, split: str, columns: tuple[str, ...]
) -> np.ndarray:
    """What `stored_keys` gives."""
    starts = range(0, dataset.splits[split].samples, KEYS_AT_ONCE)
    return np.concatenate(
        list(workers.map(partial(_keys, data, split, columns), starts, "Looking for known cases"))
    )


def _keys(data: SavedData, split: str, columns: tuple[str, ...], _: Spool, start: int) -> np.ndarray:
    return stored_keys(Dataset.open(data.location), split, columns, slice(start, start + KEYS_AT_ONCE))
