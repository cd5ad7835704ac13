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
from torch import Tensor

from pnpscale.band import Band
from pnpscale.band.shift import LEAST_CASES, count_below
from pnpscale.cores import usable_cores
from pnpscale.data.batches import SORTED_AT_ONCE, as_batch, on_unit_scale
from pnpscale.data.files import SourceFile
from pnpscale.data.images import fit_array, load_image
from pnpscale.data.inputs import Case, Input, image_cases, row_cases
from pnpscale.data.reader import input_layout
from pnpscale.devices import CPU, full_precision, gpu_memory
from pnpscale.errors import UserError
from pnpscale.model.bundle import Bundle, load_bundle
from pnpscale.model.memory import scoring_bytes
from pnpscale.model.operator import model_inputs
from pnpscale.model.tiles import at_size, tiled_outputs
from pnpscale.model.traits import views_of
from pnpscale.report.words import shift_text
from pnpscale.storage import Location, locate

CPU_PIXELS, GPU_PIXELS, MOST_CASES = 2**18, 2**25, 512  # in a batch. A CPU is fastest within its cache.
GPU_SHARE = 0.25  # of its memory, since other programs may be using it
UNDECIDED_PIXEL = 128  # not-P is 0, and P is 255

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Prediction:
    source: str  # a file's name under the input root, a table's name and row, or a position among the inputs
    probability: float | None  # in segmentation, that of the most likely pixel
    decision: str  # P, not-P, undecided or unreadable
    mask: np.ndarray | None = None  # the best one, 0 or 255, at the input's own size
    error: str | None = None
    reason: str = ""  # why it is undecided or unreadable
    id: str | None = None  # the row's, if the table has the column that pack took for ids
    cut: bool = False  # its text is longer than the model reads
    certified: bool = False  # the guarantee covers this decision
    shift: str = ""  # how its batch differs from the calibration cases, if it does
    band_mask: np.ndarray | None = None  # 0 for not-P, 128 for undecided and 255 for P
    probabilities: np.ndarray | None = None  # of each pixel


@dataclass(frozen=True)
class Loaded:
    inputs: Arrays
    shape: tuple[int, int]  # of the original image
    cut: bool


class Scored(NamedTuple):
    """The little that is kept of a case until its whole batch has been seen."""

    source: str
    full_name: str
    id: str | None
    fault: str = ""
    logit: float | None = None  # a mask's are on disk
    unfamiliar: bool = False
    shape: tuple[int, int] = (0, 0)
    cut: bool = False


class Predictor:
    def __init__(self, path: Location, device: str = "auto") -> None:
        self._bundle = load_bundle(locate(path), device)
        self.description, self.band = self._bundle.description, self._bundle.safeguards.band
        self.sees_shifts = self._bundle.safeguards.reference is not None
        self._preprocessing, self._batch_size = self.description.preprocessing, batch_size(self._bundle)

    def predict(self, inputs: Input | Iterable[Input], decimal: str | None = None) -> list[Prediction]:
        """An answer per case, in order. All cases of one call are tested together for a shift.

        For a model of images, an input is a file, folder, zip, URL, Pillow image or array. For one of rows,
        it is a table file, a data frame or a mapping from column to value.
        """
        return list(self.stream(inputs, decimal))

    def stream(self, inputs: Input | Iterable[Input], decimal: str | None = None) -> Iterator[Prediction]:
        """As `predict`, without holding all images or masks at once."""
        reference = self._bundle.safeguards.reference
        counts = np.zeros(reference.edges.shape if reference else 0, np.int64)
        with tempfile.TemporaryFile() as masks:
            batches = self._loaded(self._cases(inputs, decimal))
            cases = [case for batch in batches for case in self._score(batch, counts, masks)]
            readable = sum(not case.fault for case in cases)
            shift = reference.shift_of(counts, readable) if reference else None
            band = reference.band_under(shift, self.band) if reference else self.band
            said = shift_text(shift, self._preprocessing)
            ambiguous = len({case.source for case in cases}) < len(cases)
            masks.seek(0)
            for case in cases:
                named = case._replace(source=case.full_name or case.source) if ambiguous else case
                yield self._answer(named, band, readable, said, masks)

    def encode(self, inputs: Input | Iterable[Input], decimal: str | None = None) -> Arrays:
        """The inputs of the exported ONNX graph."""
        cases = []
        for case in self._cases(inputs, decimal):
            if isinstance(loaded := self._load(case), str):
                raise UserError(f"{case.source}: {loaded}")
            cases.append(loaded)
        return self._stacked(cases)

    def _cases(self, inputs: Input | Iterable[Input], decimal: str | None) -> Iterator[Case]:
        rows = self._preprocessing.rows
        return row_cases(inputs, rows, decimal) if rows else image_cases(inputs)

    def _loaded(self, cases: Iterator[Case]) -> Iterator[list[tuple[Case, Loaded | str]]]:
        count = SORTED_AT_ONCE if self._preprocessing.sorts_by_length else self._batch_size
        batches = iter(lambda: list(itertools.islice(cases, count)), [])
        if not self._preprocessing.channels:  # encoding rows holds the GIL, so a thread would stall the model
            yield from ([(case, self._load(case)) for case in rows] for rows in batches)
            return
        with ThreadPoolExecutor(min(usable_cores(), 8)) as threads:
            loading = ([(case, threads.submit(self._load, case)) for case in batch] for batch in batches)
            # Taking pairs starts the next batch loading.
            for batch, _ in itertools.pairwise(itertools.chain(loading, [[]])):
                yield [(case, future.result()) for case, future in batch]

    def _load(self, case: Case) -> Loaded | str:
        """Or why it cannot be read."""
        size, channels, rows = (
            self._preprocessing.size,
            self._preprocessing.channels,
            self._preprocessing.rows,
        )
        inputs, shape, cut = {"pictured": np.array(case.image is not None)}, (size, size), False
        try:
            if isinstance(case.image, SourceFile):
                inputs["images"], shape = load_image(case.image.read(), size, channels)
            elif case.image is not None:
                inputs["images"] = fit_array(case.image, size, channels)
                shape = case.image.shape[0], case.image.shape[1]
        except UserError as error:
            return str(error)
        if rows:
            inputs["symbols"], inputs["values"], cut = rows.encode(case.cells or {})
        return case.fault or Loaded(inputs, shape, cut)

    def _stacked(self, cases: list[Loaded]) -> Arrays:
        arrays = {
            name: np.zeros((len(cases), *shape), kind)
            for name, kind, shape in input_layout(self._preprocessing)
        }
        for name, array in arrays.items():
            for at, case in enumerate(cases):
                array[at] = case.inputs.get(name, 0)
        return arrays

    def _score(
        self, batch: list[tuple[Case, Loaded | str]], counts: np.ndarray, masks: IO[bytes]
    ) -> Iterator[Scored]:
        """Adds to the `counts` for the test of a shift, and to the file of `masks`."""
        outputs = iter(self._by_length([each for _, each in batch if isinstance(each, Loaded)], counts))
        for case, loaded in batch:
            if isinstance(loaded, str):
                yield Scored(case.source, case.full_name, case.id, loaded)
                continue
            logits, unfamiliar = next(outputs)
            if logits.ndim:
                np.save(masks, logits)
            logit = None if logits.ndim else float(logits)
            yield Scored(
                case.source, case.full_name, case.id, "", logit, unfamiliar, loaded.shape, loaded.cut
            )

    def _answer(self, case: Scored, band: Band, readable: int, shift: str, masks: IO[bytes]) -> Prediction:
        if case.fault:
            return Prediction(
                case.source, None, "unreadable", error=case.fault, reason=case.fault, id=case.id
            )
        certified, logit, pixels = is_certified(band, readable, case.unfamiliar), case.logit, {}
        band = dataclasses.replace(band, lower=0, upper=1) if case.unfamiliar else band
        if logit is None:
            logits = at_size(torch.from_numpy(np.load(masks)).to(self._bundle.model.device), case.shape)
            logit, pixels = logits.max().item(), _masks(logits, band)
        probability = 1 / (1 + math.exp(min(-logit, 700)))
        decision = band.decision(probability)
        why = reason(decision, self.band.decision(probability), case.unfamiliar)
        return Prediction(
            case.source,
            probability,
            decision,
            reason=why,
            id=case.id,
            cut=case.cut,
            certified=certified,
            shift=shift,
            **pixels,
        )

    def _by_length(self, cases: list[Loaded], counts: np.ndarray) -> list[tuple[np.ndarray, bool]]:
        """Each case's outputs, from batches whose texts are of like length."""
        order = sorted(range(len(cases)), key=lambda at: np.count_nonzero(cases[at].inputs.get("symbols", 0)))
        outputs: dict[int, tuple[np.ndarray, bool]] = {}
        for start in range(0, len(order), self._batch_size):
            places = order[start : start + self._batch_size]
            logits, unfamiliar = self._outputs(self._stacked([cases[at] for at in places]), counts)
            outputs.update(zip(places, zip(logits, unfamiliar, strict=True), strict=True))
        return [outputs[at] for at in range(len(cases))]

    def _outputs(self, arrays: Arrays, counts: np.ndarray) -> tuple[np.ndarray, list[bool]]:
        """Logits, and which inputs are unfamiliar."""
        model, safeguards = self._bundle.model, self._bundle.safeguards
        batch = model_inputs(on_unit_scale(as_batch(arrays, model.device)), self._preprocessing)
        with torch.no_grad(), full_precision():
            logits, _, traits = tiled_outputs(model, batch)
            unfamiliar = safeguards.unfamiliar(traits).tolist()
        if safeguards.reference:
            counts += count_below(safeguards.reference.edges, views_of(logits, traits))
        return logits.cpu().numpy(), unfamiliar


def _masks(logits: Tensor, band: Band) -> dict[str, Any]:
    below, above = band.sides(logits)
    masks = {
        "mask": (logits >= 0).byte() * 255,
        "band_mask": ((~below).byte() * UNDECIDED_PIXEL).masked_fill_(above, 255),
        "probabilities": logits.sigmoid(),
    }
    return {name: mask.cpu().numpy() for name, mask in masks.items()}


def batch_size(bundle: Bundle) -> int:
    preprocessing, device = bundle.description.preprocessing, bundle.model.device
    pixels = preprocessing.size**2 + (preprocessing.rows.slots if preprocessing.rows else 0) ** 2 // 8 + 1
    if device == CPU:
        return min(max(CPU_PIXELS // pixels, 1), MOST_CASES)
    room = GPU_SHARE * gpu_memory(device) / scoring_bytes(bundle.model.architecture, preprocessing.size)
    return min(max(min(int(room), GPU_PIXELS // pixels), 1), MOST_CASES)


def is_certified(band: Band, batch: int, unfamiliar: bool) -> bool:
    """`band` decided the batch. Where that is too small to test, each case goes by its own familiarity."""
    return band.certified and (batch >= LEAST_CASES or not unfamiliar)


def reason(decision: str, by_plain_band: str, unfamiliar: bool) -> str:
    if unfamiliar:
        return "unlike the training data"
    if decision != "undecided":
        return ""
    return "in the band" if by_plain_band == "undecided" else "its batch has shifted"
