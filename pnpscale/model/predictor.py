"""A saved model applied to users' cases, without Ray or DeepSpeed."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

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
from pnpscale.model.tiles import tiled_outputs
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
    mask: np.ndarray | None = None  # at the input's own size
    error: str | None = None
    reason: str = ""  # why it is undecided or unreadable
    id: str | None = None  # the row's, if the table has the column that pack took for ids
    cut: bool = False  # its text is longer than the model reads


@dataclass(frozen=True)
class Loaded:
    inputs: Arrays
    shape: tuple[int, int]  # of the original image
    cut: bool


class Predictor:
    def __init__(self, path: Location, device: str = "auto") -> None:
        self._bundle = load_bundle(locate(path), device)
        self.description, self.band = self._bundle.description, self._bundle.band
        self._preprocessing, self._batch_size = self.description.preprocessing, batch_size(self._bundle)

    def predict(self, inputs: Input | Iterable[Input], decimal: str | None = None) -> list[Prediction]:
        """An answer per case, in order.

        For a model of images, an input is a file, folder, zip, URL, Pillow image or array. For one of rows,
        it is a table file, a data frame or a mapping from column to value.
        """
        return list(self.stream(inputs, decimal))

    def stream(self, inputs: Input | Iterable[Input], decimal: str | None = None) -> Iterator[Prediction]:
        """As `predict`, without holding all images or answers at once."""
        cases = self._cases(inputs, decimal)
        count = SORTED_AT_ONCE if self._preprocessing.sorts_by_length else self._batch_size
        batches = iter(lambda: list(itertools.islice(cases, count)), [])
        if not self._preprocessing.channels:  # encoding rows holds the GIL, so a thread would stall the model
            for rows in batches:
                yield from self._answer([(case, self._load(case)) for case in rows])
            return
        with ThreadPoolExecutor(min(usable_cores(), 8)) as threads:
            loading = ([(case, threads.submit(self._load, case)) for case in batch] for batch in batches)
            # Taking pairs starts the next batch loading.
            for batch, _ in itertools.pairwise(itertools.chain(loading, [[]])):
                yield from self._answer([(case, future.result()) for case, future in batch])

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

    def _answer(self, batch: list[tuple[Case, Loaded | str]]) -> Iterator[Prediction]:
        readable = [loaded for _, loaded in batch if isinstance(loaded, Loaded)]
        outputs = iter(self._by_length(readable))
        for case, loaded in batch:
            if isinstance(loaded, str):
                yield Prediction(case.source, None, "unreadable", error=loaded, reason=loaded, id=case.id)
                continue
            (logits, unfamiliar), mask = next(outputs), None
            band = dataclasses.replace(self.band, lower=0, upper=1) if unfamiliar else self.band
            if logits.ndim:
                logits = functional.interpolate(
                    logits[None, None], loaded.shape, mode="bilinear", antialias=True
                )
                below, above = band.sides(logits[0, 0])
                mask = ((~below).byte() * UNDECIDED_PIXEL).masked_fill_(above, 255).cpu().numpy()
            probability = logits.max().double().sigmoid().item()
            decision = str(band.choose(probability))
            yield Prediction(
                case.source,
                probability,
                decision,
                mask,
                None,
                reason(decision, unfamiliar),
                case.id,
                loaded.cut,
            )

    def _by_length(self, cases: list[Loaded]) -> list[tuple[Tensor, bool]]:
        """Each case's outputs, from batches whose texts are of like length."""
        order = sorted(range(len(cases)), key=lambda at: np.count_nonzero(cases[at].inputs.get("symbols", 0)))
        outputs: dict[int, tuple[Tensor, bool]] = {}
        for start in range(0, len(order), self._batch_size):
            places = order[start : start + self._batch_size]
            logits, unfamiliar = self._outputs(self._stacked([cases[at] for at in places]))
            outputs.update(zip(places, zip(logits, unfamiliar, strict=True), strict=True))
        return [outputs[at] for at in range(len(cases))]

    def _outputs(self, arrays: Arrays) -> tuple[Tensor, list[bool]]:
        """Logits, and which inputs are unfamiliar."""
        model, familiarity = self._bundle.model, self._bundle.familiarity
        batch = model_inputs(on_unit_scale(as_batch(arrays, model.device)), self._preprocessing)
        with torch.no_grad(), full_precision():
            logits, _, traits = tiled_outputs(model, batch)
            unfamiliar = (
                (familiarity.strangeness(traits) > 1).tolist() if familiarity else [False] * len(logits)
            )
        return logits if logits.ndim > 1 else logits.cpu(), unfamiliar  # masks are enlarged on the device


def batch_size(bundle: Bundle) -> int:
    preprocessing, device = bundle.description.preprocessing, bundle.model.device
    pixels = preprocessing.size**2 + (preprocessing.rows.slots if preprocessing.rows else 0) ** 2 // 8 + 1
    if device == CPU:
        return min(max(CPU_PIXELS // pixels, 1), MOST_CASES)
    room = GPU_SHARE * gpu_memory(device) / scoring_bytes(bundle.model.architecture, preprocessing.size)
    return min(max(min(int(room), GPU_PIXELS // pixels), 1), MOST_CASES)


def reason(decision: str, unfamiliar: bool) -> str:
    return "unlike the training data" if unfamiliar else "in the band" if decision == "undecided" else ""
