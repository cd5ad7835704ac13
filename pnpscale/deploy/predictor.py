"""A saved model applied to users' cases, without Ray or DeepSpeed."""

import dataclasses
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from pnpscale.band import Band
from pnpscale.band.shift import LEAST_CASES, count_below
from pnpscale.data.batches import SORTED_AT_ONCE, Batch, trimmed
from pnpscale.data.reader import Arrays
from pnpscale.deploy.bundle import load_bundle
from pnpscale.evaluation.wording import shift_text
from pnpscale.inputs.base import Case
from pnpscale.inputs.cases import Given
from pnpscale.model.safeguards import views_of
from pnpscale.system.cores import usable_cores
from pnpscale.system.devices import full_precision, sent, staged
from pnpscale.system.errors import UserError
from pnpscale.system.storage import Location, locate

WINDOWS = 7  # along each side of an image, to explain it


@dataclass(frozen=True)
class Prediction:
    source: str  # a file's name under the input root, a table's name and row, or a position among the inputs
    probability: float | None  # in segmentation, that of the most likely pixel
    decision: str  # P, not-P, undecided or unreadable
    mask: np.ndarray | None = None  # the best one, 0 or 255, at the input's own size
    reason: str = ""  # why it is undecided or unreadable
    id: str | None = None  # the row's, if the table has the column that pack took for ids
    cut: bool = False  # its text is longer than the model reads
    certified: bool = False  # the guarantee covers this decision
    shift: str = ""  # how its batch differs from the calibration cases, if it does
    band_mask: np.ndarray | None = None  # 0 for not-P, 128 for undecided and 255 for P
    probabilities: np.ndarray | None = None  # of each pixel
    question: str | None = None  # if the model has several
    affine: np.ndarray | None = None  # of a volume: from a mask's indices and a 1 to mm, as DICOM counts them
    # With `explain`. Each tells how far the logit falls without a part, so what is above 0 speaks for P.
    map: np.ndarray | None = None  # at the model's size
    map_picture: np.ndarray | None = None  # RGB
    contributions: list[tuple[str, float]] | None = None  # of fields and words


class Predictions(list[Prediction]):
    def to_frame(self) -> Any:
        """A pandas data frame with the columns of predictions.csv."""
        import pandas

        names = ["source", "probability", "decision", "reason", "id", "certified", "question"]
        kept = [
            name
            for name in names
            if name not in ("id", "question") or any(getattr(own, name) for own in self)
        ]
        return pandas.DataFrame({name: [getattr(own, name) for own in self] for name in kept})


class Scored(NamedTuple):
    """The little that is kept of a case until its whole batch has been seen. Its logits are on disk."""

    source: str
    full_name: str
    id: str | None
    fault: str = ""
    axes: tuple[int, ...] = ()  # of its logits for one question
    unfamiliar: bool = False
    shape: tuple[int, ...] = ()  # of the original image
    cut: bool = False
    affine: np.ndarray | None = None
    explanation: tuple[str, ...] = ()  # the fields that follow the logits of each question


class Asked(NamedTuple):
    """A question, as one batch is to be answered."""

    name: str | None
    plain: Band
    band: Band  # which a shift widens
    shift: str
    readable: int  # how many of its cases are


class Predictor:
    def __init__(self, path: Location, device: str = "auto") -> None:
        self.bundle = load_bundle(locate(path), device)
        self.description, self.band = self.bundle.description, self.bundle.safeguards.band
        self.bands = {
            name: each.band
            for name, each in zip(self.description.questions, self.bundle.each_question, strict=False)
        }
        self._device = self.bundle.model.device
        self.sees_shifts = self.bundle.safeguards.reference is not None
        self.task = self.bundle.task
        self._inputs = self.bundle.inputs
        self._batch_size = self.bundle.batch_size

    @property
    def at_once(self) -> int:
        """The cases that are loaded together."""
        return SORTED_AT_ONCE if all(each.sorts_by_length for each in self._inputs) else self._batch_size

    def predict(
        self, inputs: Given | Iterable[Given], decimal: str | None = None, explain: bool = False
    ) -> Predictions:
        """An answer per case and question, in order. All cases of one call are tested together for a shift.

        For a model of images, an input is a file, folder, zip, URL, Pillow image or array. For one of rows,
        it is a table file, a data frame or a mapping from column to value.
        """
        return Predictions(self.stream(inputs, decimal, explain))

    def stream(
        self, inputs: Given | Iterable[Given], decimal: str | None = None, explain: bool = False
    ) -> Iterator[Prediction]:
        """As `predict`, without holding all images or masks at once."""
        with tempfile.TemporaryFile() as spool:
            cases, counts = self.score(self.cases(inputs, decimal), spool, explain)
            spool.seek(0)
            yield from self.answers(named_apart(cases), self.asked(cases, counts), spool)

    def cases(self, inputs: Given | Iterable[Given], decimal: str | None) -> Iterator[Case]:
        return self._inputs[-1].cases(inputs, decimal)

    def no_counts(self) -> list[np.ndarray]:
        """For each question, what the test of a shift needs. It adds up over cases."""
        references = (own.reference for own in self.bundle.each_question)
        return [np.zeros(own.edges.shape if own else 0, np.int64) for own in references]

    def score(
        self, cases: Iterator[Case], spool: IO[bytes], explain: bool
    ) -> tuple[list[Scored], list[np.ndarray]]:
        if explain and self.task.pixels:
            raise UserError(
                "explain is for models that classify. A mask already shows where its answer lies."
            )
        counts = self.no_counts()
        return [
            case for batch in self._loaded(cases) for case in self._score(batch, counts, spool, explain)
        ], counts

    def asked(self, cases: list[Scored], counts: list[np.ndarray]) -> list[Asked]:
        readable, questions = sum(not case.fault for case in cases), []
        names: list[str | None] = [*self.bands] or [None]
        for name, own, below in zip(names, self.bundle.each_question, counts, strict=True):
            shift = own.reference.shift_of(below, readable) if own.reference else None
            band = own.reference.band_under(shift, own.band) if own.reference else own.band
            questions.append(Asked(name, own.band, band, shift_text(shift, self._inputs), readable))
        return questions

    def answers(
        self, cases: Iterable[Scored], questions: list[Asked], spool: IO[bytes]
    ) -> Iterator[Prediction]:
        return (self._answer(case, asked, spool) for case in cases for asked in questions)

    def encode(self, inputs: Given | Iterable[Given], decimal: str | None = None) -> Arrays:
        """The inputs of the exported ONNX graph."""
        cases = []
        for case in self.cases(inputs, decimal):
            if isinstance(loaded := self._load(case), str):
                raise UserError(f"{case.source}: {loaded}")
            cases.append(loaded)
        return self._stacked(cases)

    def _loaded(self, cases: Iterator[Case]) -> Iterator[list[tuple[Case, Arrays | str]]]:
        batches = itertools.batched(cases, self.at_once)
        if not any(each.loads_in_threads for each in self._inputs):
            yield from ([(case, self._load(case)) for case in rows] for rows in batches)
            return
        with ThreadPoolExecutor(min(usable_cores(), 8)) as threads:
            loading = ([(case, threads.submit(self._load, case)) for case in batch] for batch in batches)
            # Taking pairs starts the next batch loading.
            for batch, _ in itertools.pairwise(itertools.chain(loading, [[]])):
                yield [(case, future.result()) for case, future in batch]

    def _load(self, case: Case) -> Arrays | str:
        """Or why it cannot be read."""
        try:
            return case.fault or {
                name: array for each in self._inputs for name, array in each.load(case).items()
            }
        except UserError as error:
            return str(error)

    def _stacked(self, cases: list[Arrays]) -> Arrays:
        if self._inputs[0].any_shape:
            return {"images": np.stack([case["images"] for case in cases])}
        arrays = {name: np.zeros((len(cases), *shape), kind) for name, kind, shape in self._inputs.layout}
        for name, array in arrays.items():
            for at, case in enumerate(cases):
                array[at] = case.get(name, 0)
        return arrays

    def _score(
        self,
        batch: list[tuple[Case, Arrays | str]],
        counts: list[np.ndarray],
        spool: IO[bytes],
        explain: bool,
    ) -> Iterator[Scored]:
        """Adds to the `counts` for the test of a shift, and writes the logits to `spool`."""
        outputs = iter(self._by_length([each for _, each in batch if not isinstance(each, str)], counts))
        for case, loaded in batch:
            if isinstance(loaded, str):
                yield Scored(case.source, case.full_name, case.id, loaded)
                continue
            logits, unfamiliar = next(outputs)
            explanations = (explain and self._explained(loaded)) or [{}] * len(logits)
            for own, fields in zip(logits, explanations, strict=True):
                spool.write(own.tobytes())
                for value in fields.values():
                    np.save(spool, np.array(value, object).astype(str) if isinstance(value, list) else value)
            shape, cut = tuple(map(int, loaded.get("shape", ()))), bool(loaded.get("cut"))
            yield Scored(
                case.source,
                case.full_name,
                case.id,
                "",
                logits.shape[1:],
                unfamiliar,
                shape,
                cut,
                loaded.get("affine"),
                tuple(explanations[0]),
            )

    def _answer(self, case: Scored, asked: Asked, spool: IO[bytes]) -> Prediction:
        if case.fault:
            return Prediction(
                case.source, None, "unreadable", reason=case.fault, id=case.id, question=asked.name
            )
        certified = is_certified(asked.band, asked.readable, case.unfamiliar)
        band = dataclasses.replace(asked.band, lower=0, upper=1) if case.unfamiliar else asked.band
        logits = np.ndarray(case.axes, np.float32, spool.read(4 * math.prod(case.axes)))
        logit, more = self.task.answer(logits, case.shape, band, self._device)
        more = self._inputs[0].as_given(more, case.affine)
        more |= {name: np.load(spool) for name in case.explanation}
        if "contributions" in more:
            more["contributions"] = [(name, float(fall)) for name, fall in more["contributions"].tolist()]
        probability = 1 / (1 + math.exp(min(-logit, 700)))
        decision = band.decision(probability)
        why = reason(decision, asked.plain.decision(probability), case.unfamiliar)
        more |= {"reason": why, "id": case.id, "cut": case.cut, "certified": certified}
        more |= {"shift": asked.shift, "question": asked.name}
        return Prediction(case.source, probability, decision, **more)

    def _by_length(self, cases: list[Arrays], counts: list[np.ndarray]) -> list[tuple[np.ndarray, bool]]:
        """Each case's outputs, from batches whose texts are of like length."""
        order = sorted(range(len(cases)), key=lambda at: int(cases[at].get("length", 0)))
        outputs: dict[int, tuple[np.ndarray, bool]] = {}
        for start in range(0, len(order), self._batch_size):
            places = order[start : start + self._batch_size]
            logits, unfamiliar = self._outputs(self._stacked([cases[at] for at in places]), counts)
            outputs.update(zip(places, zip(logits, unfamiliar, strict=True), strict=True))
        return [outputs[at] for at in range(len(cases))]

    def _batch(self, arrays: Arrays) -> Batch:
        return self._inputs.scaled(sent(staged(trimmed(self._inputs, arrays), self._device), self._device))

    def _explained(self, case: Arrays) -> list[dict[str, Any]]:
        def logits(copies: Batch) -> torch.Tensor:
            return self.bundle.scorer(copies, False).logits

        with torch.no_grad(), full_precision():
            return self._inputs.explained(
                logits, self._batch(self._stacked([case])), self._batch_size, WINDOWS
            )

    def _outputs(self, arrays: Arrays, counts: list[np.ndarray]) -> tuple[np.ndarray, list[bool]]:
        """Logits, and which inputs are unfamiliar."""
        safeguards = self.bundle.safeguards
        with torch.no_grad(), full_precision():
            outputs = self.bundle.scorer(self._batch(arrays))
            unfamiliar = safeguards.unfamiliar(outputs.traits).tolist()
        for at, own in enumerate(self.bundle.each_question):
            if own.reference:
                counts[at] += count_below(own.reference.edges, views_of(outputs.of(at)))
        return outputs.logits.cpu().numpy(), unfamiliar


def named_apart(cases: list[Scored]) -> Iterable[Scored]:
    if len({case.source for case in cases}) == len(cases):
        return cases
    return (case._replace(source=case.full_name or case.source) for case in cases)


def is_certified(band: Band, batch: int, unfamiliar: bool) -> bool:
    """`band` decided the batch. Where that is too small to test, each case goes by its own familiarity."""
    return band.certified and (batch >= LEAST_CASES or not unfamiliar)


def reason(decision: str, by_plain_band: str, unfamiliar: bool) -> str:
    if unfamiliar:
        return "unlike the training data"
    if decision != "undecided":
        return ""
    return "in the band" if by_plain_band == "undecided" else "its batch has shifted"
