"""Mask files to `Label` pixels, by one encoding that is decided for the whole set."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pnpscale.decode.images import is_npy, open_upright, read_npy, refusing_damage
from pnpscale.decode.labels import Label

COLOUR = 2**24  # a value from here on is this plus 0xRRGGBB


@dataclass(frozen=True)
class MaskEncoding:
    positive: list[int]  # empty for every value but 0
    ambiguous: list[int]
    ignore: list[int]
    blurred: bool  # all masks are cut at the threshold, and not only JPEG files
    threshold: int

    def load(self, contents: Sequence[bytes]) -> np.ndarray:
        """The union of an image's masks."""
        layers = np.stack([self._labels(content) for content in contents])
        return np.where((layers == Label.P).any(0), np.uint8(Label.P), layers.max(0))

    def _labels(self, content: bytes) -> np.ndarray:
        values, jpeg = read_mask(content)
        if jpeg or self.blurred:
            return (brightness(values) >= self.threshold).astype(np.uint8)
        labels = (np.isin(values, self.positive) if self.positive else values != 0).astype(np.uint8)
        labels[np.isin(values, self.ambiguous)] = Label.AMBIGUOUS
        labels[np.isin(values, self.ignore)] = Label.IGNORE
        return labels


def resized(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    areas = np.zeros((len(Label), *shape), np.float32)
    for label in np.flatnonzero(np.bincount(labels.ravel())):
        region = Image.fromarray((labels == label).astype(np.float32))
        areas[label] = np.asarray(region.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))
    mask = areas.argmax(0).astype(np.uint8)
    if areas[Label.P].any() and not (mask == Label.P).any():
        mask.flat[areas[Label.P].argmax()] = Label.P  # a tiny lesion must not turn into a healthy image
    return mask


def compressed(labels: np.ndarray) -> bytes:
    np.savez_compressed(file := io.BytesIO(), labels=labels)
    return file.getvalue()


def decompressed(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))["labels"]


def read_mask(content: bytes) -> tuple[np.ndarray, bool]:
    """A number per pixel, and whether the file is a JPEG."""
    with refusing_damage():
        if is_npy(content):
            array = read_npy(content)
            return np.rint(array.reshape(array.shape[:2])).astype(np.int32), False
        image = open_upright(content)
        jpeg = image.format in ("JPEG", "MPO")
        if image.mode == "F":
            return np.rint(np.asarray(image)).astype(np.int32), jpeg
        if image.mode == "1":
            image = image.convert("L")
        if image.mode == "L" or image.mode.startswith("I"):
            return np.asarray(image).astype(np.int32), jpeg
        colours = np.asarray(image.convert("RGBA")).astype(np.int32)
    values, alpha = colour_values(colours[..., :3]), colours[..., 3]
    if image.mode == "P":
        # Indices are class numbers, unless an editor has ordered the palette so that 0 is no background.
        first = (image.getpalette() or [0, 0, 0])[:3]
        if not any(first) or (first != [255] * 3 and values.all()):
            return np.asarray(image).astype(np.int32), jpeg
    if not alpha.all():  # painted on a transparent layer, perhaps in black
        painted = alpha > alpha.max() // 2
        return np.where(painted, values if values[painted].any() else 255, 0), jpeg
    return values, jpeg


def colour_values(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours, -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def brightness(values: np.ndarray) -> np.ndarray:
    if values.max() < COLOUR:
        return values
    return np.maximum.reduce([(values >> shift) & 255 for shift in (16, 8, 0)])
