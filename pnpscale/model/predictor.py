"""A saved model applied to users' images, without Ray or DeepSpeed."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional
from upath import UPath

from pnpscale.cores import usable_cores
from pnpscale.data.files import SourceFile, list_images
from pnpscale.data.images import fit_array, load_image
from pnpscale.errors import UserError
from pnpscale.model.bundle import load_bundle
from pnpscale.model.operator import normalise
from pnpscale.model.tiles import tiled_outputs
from pnpscale.storage import Location, locate

BATCH_PIXELS = 2**18
MASK_VALUES = (np.uint8(0), np.uint8(128), np.uint8(255))  # not-P, undecided, P

Input = Location | SourceFile | np.ndarray | Image.Image
Loaded = tuple[np.ndarray, tuple[int, int]] | UserError


@dataclass(frozen=True)
class Prediction:
    source: str  # a file's name under the input root, or an array's position among the inputs
    probability: float | None  # in segmentation, that of the most likely pixel
    decision: str  # P, not-P, undecided or unreadable
    mask: np.ndarray | None = None  # MASK_VALUES, at the input's own size
    error: str | None = None
    reason: str = ""  # why it is undecided or unreadable


class Predictor:
    def __init__(self, path: Location, device: str = "auto") -> None:
        self._bundle = load_bundle(locate(path), device)
        self.description, self.band = self._bundle.description, self._bundle.description.band

    def predict(self, inputs: Input | Iterable[Input]) -> list[Prediction]:
        """An answer per image, in order. An input is a file, folder, zip, URL, Pillow image or array."""
        return list(self.stream(inputs))

    def stream(self, inputs: Input | Iterable[Input]) -> Iterator[Prediction]:
        """As `predict`, holding only two batches at a time."""
        images, size = _named_images(inputs), self.description.preprocessing.size
        batches = iter(lambda: list(itertools.islice(images, batch_size(size))), [])
        with ThreadPoolExecutor(min(usable_cores(), 8)) as threads:
            loading = (
                [(name, threads.submit(self._load, image)) for name, image in batch] for batch in batches
            )
            for batch, _ in itertools.pairwise(
                itertools.chain(loading, [[]])
            ):  # starts the next batch loading
                yield from self._answer([(name, future.result()) for name, future in batch])

    def _load(self, image: SourceFile | np.ndarray) -> Loaded:
        size, channels = self.description.preprocessing.size, self.description.preprocessing.channels
        try:
            if isinstance(image, SourceFile):
                return load_image(image.read(), size, channels)
            return fit_array(image, size, channels), (image.shape[0], image.shape[1])
        except UserError as error:
            return error

    def _answer(self, batch: list[tuple[str, Loaded]]) -> Iterator[Prediction]:
        readable = [loaded[0] for _, loaded in batch if not isinstance(loaded, UserError)]
        outputs = zip(*self._outputs(np.stack(readable)), strict=True) if readable else iter(())
        for name, loaded in batch:
            if isinstance(loaded, UserError):
                yield Prediction(name, None, "unreadable", error=str(loaded), reason=str(loaded))
                continue
            (logits, unfamiliar), mask = next(outputs), None
            band = dataclasses.replace(self.band, lower=0, upper=1) if unfamiliar else self.band
            if logits.ndim:
                full = functional.interpolate(
                    torch.from_numpy(logits)[None, None], loaded[1], mode="bilinear", antialias=True
                )
                logits = full[0, 0].numpy()
                mask = band.choose(_probabilities(logits), MASK_VALUES)
            probability = float(_probabilities(logits.max()))
            decision = str(band.choose(probability))
            yield Prediction(name, probability, decision, mask, reason=reason(decision, unfamiliar))

    def _outputs(self, pixels: np.ndarray) -> tuple[np.ndarray, list[bool]]:
        """Logits, and which inputs are unfamiliar."""
        model, familiarity = self._bundle.model, self._bundle.familiarity
        images = normalise(
            torch.from_numpy(pixels).to(model.bias.device) / 255, self.description.preprocessing
        )
        with full_precision():
            logits, traits = tiled_outputs(model, images)
        unfamiliar = (familiarity.strangeness(traits) > 1).tolist() if familiarity else [False] * len(pixels)
        return logits.cpu().numpy(), unfamiliar


def batch_size(side: int) -> int:
    return max(BATCH_PIXELS // side**2, 1)


def reason(decision: str, unfamiliar: bool) -> str:
    return "unlike the training data" if unfamiliar else "in the band" if decision == "undecided" else ""


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """The band was certified on scores in full fp32."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def _probabilities(logits: np.ndarray) -> np.ndarray:
    return torch.as_tensor(logits).double().sigmoid().numpy()


def _named_images(inputs: Input | Iterable[Input]) -> Iterator[tuple[str, SourceFile | np.ndarray]]:
    if isinstance(inputs, np.ndarray):
        single = inputs.ndim < 3 or (inputs.ndim == 3 and inputs.shape[2] <= 4)
    else:
        single = isinstance(inputs, str | os.PathLike | UPath) or not isinstance(inputs, Iterable)
    for position, item in enumerate([inputs] if single else inputs):  # type: ignore[arg-type]
        if isinstance(item, SourceFile):
            yield item.name, item
        elif isinstance(item, str | os.PathLike | UPath):
            yield from ((file.name, file) for file in list_images(str(item)))
        elif isinstance(item, Image.Image):
            picture = ImageOps.exif_transpose(item)
            yield str(position), np.asarray(picture if picture.mode[0] in "IF" else picture.convert("RGB"))
        else:
            yield str(position), np.asarray(item)
