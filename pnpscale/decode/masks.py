"""Mask files to `Label` pixels, by one encoding that is decided for the whole set."""

import functools
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pnpscale.decode.images import decode
from pnpscale.decode.labels import Label
from pnpscale.decode.pixels import STRIP

COLOUR = 2**24  # a value from here on is this plus 0xRRGGBB


@dataclass(frozen=True)
class MaskEncoding:
    positive: list[int]  # empty for every value but 0
    ambiguous: list[int]
    ignore: list[int]
    blurred: bool  # masks with soft edges are cut, and not only JPEG files
    threshold: int = 0  # where data formats before 3 cut every mask of such a set; now each at its own half

    def load(self, contents: Iterable[bytes]) -> np.ndarray:
        """The union of an image's masks."""

        return union(map(self._labels, contents))

    def _labels(self, content: bytes) -> np.ndarray:
        values, jpeg, _ = read_mask(content)
        if jpeg or (self.blurred and (self.threshold or is_soft(values, value_counts(values)))):
            gray = brightness(values)
            return (gray >= (self.threshold or max(gray.max() // 2, 1))).view(np.uint8)
        return self.of_values(values)

    def of_values(self, values: np.ndarray) -> np.ndarray:
        labels = np.full(values.shape, not self.positive, np.uint8) * (values != 0)
        for label, named in (
            (Label.P, self.positive),
            (Label.AMBIGUOUS, self.ambiguous),
            (Label.IGNORE, self.ignore),
        ):
            for value in named:
                labels[values == value] = label
        return labels


def union(masks: Iterable[np.ndarray]) -> np.ndarray:
    def of_two(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.where(
            (first == Label.P) | (second == Label.P), np.uint8(Label.P), np.maximum(first, second)
        )

    return functools.reduce(of_two, masks)


def value_counts(values: np.ndarray) -> Counter[int]:
    counts = Counter[int]()
    for strip in np.array_split(values, -(-values.size // STRIP)):
        counts.update(
            dict(zip(*(each.tolist() for each in np.unique(strip, return_counts=True)), strict=True))
        )
    return counts


def is_soft(values: np.ndarray, counts: Counter[int]) -> bool:
    """Blurred, or once a JPEG. In classes and objects most pixels equal their neighbours."""
    if len(counts) <= 4 or not 64 <= (gray := brightness(values)).max() <= 255:
        return False
    inner, top = gray[:-1, :-1], int(gray.max())
    flat = (inner == gray[1:, :-1]) & (inner == gray[:-1, 1:])
    noisy_top = (
        sum(top - 16 < level < top for level in set(brightness(np.array([[*counts]]))[0].tolist())) > 1
    )
    between = (inner >= 16) & (inner <= top - 16) if noisy_top else (inner > 0) & (inner < top)
    return bool((between & flat).sum() <= 0.1 * between.sum())


def resized(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    areas = np.zeros((len(Label), *shape), np.float32)
    for label in Label:
        if (region := labels == label.value).any():
            areas[label] = np.asarray(
                Image.fromarray(region).convert("F").resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
            )
    mask = areas.argmax(0).astype(np.uint8)
    if areas[Label.P].any() and not (mask == Label.P).any():
        mask.flat[areas[Label.P].argmax()] = Label.P  # a tiny lesion must not turn into a healthy image
    return mask


def read_mask(content: bytes) -> tuple[np.ndarray, bool, int]:
    """A number per pixel, whether the file is a JPEG, and its EXIF orientation."""
    picture, jpeg = decode(content), content.startswith(b"\xff\xd8")
    if isinstance(image := picture.values, np.ndarray):
        values = image.max(2) if image.ndim == 3 else image
        return (
            np.rint(np.nan_to_num(values)).astype(np.int32) if values.dtype.kind == "f" else values,
            jpeg,
            picture.orientation,
        )
    return _values(image), jpeg, picture.orientation


def _values(image: Image.Image) -> np.ndarray:
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))
    values, alpha = np.empty(image.size[::-1], np.int32), np.empty(image.size[::-1], np.uint8)
    for top in range(0, image.height, rows := max(STRIP // image.width, 1)):
        colours = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA"))
        values[top : top + rows], alpha[top : top + rows] = colour_values(colours[..., :3]), colours[..., 3]
    if image.mode == "P":
        # Indices are class numbers, unless an editor has ordered the palette so that 0 is no background.
        first = (image.getpalette() or [0, 0, 0])[:3]
        if not any(first) or (first != [255] * 3 and values.all()):
            return np.asarray(image)
    if not alpha.all():  # painted on a transparent layer, perhaps in black
        values *= (painted := alpha > alpha.max() // 2)
        return values if values.any() else painted * np.uint8(255)
    return values


def colour_values(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def compressed(labels: np.ndarray) -> bytes:
    np.savez_compressed(file := io.BytesIO(), labels=labels)
    return file.getvalue()


def decompressed(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))["labels"]


def brightness(values: np.ndarray) -> np.ndarray:
    if values.max() < COLOUR:
        return values
    return values.astype("<i4", copy=False)[..., None].view(np.uint8)[..., :3].max(-1)
