"""Mask files to `Label` pixels, by one encoding that is decided for the whole set."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import Label
from pnpscale.data.images import is_npy, open_upright, read_npy, refusing_damage
from pnpscale.data.items import Findings
from pnpscale.errors import UserError

_COLOUR = 2**24  # a value from here on is this plus 0xRRGGBB
_VOID = 255  # by PASCAL VOC's convention, among small class numbers


@dataclass(frozen=True)
class MaskSummary:
    shape: tuple[int, ...]
    values: frozenset[int]
    jpeg: bool
    brightest: int
    midtones: int
    flat_midtones: int  # those equal to their neighbours: regions have them, blurred edges do not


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
        values, jpeg = _read(content)
        if jpeg or self.blurred:
            return (_brightness(values) >= self.threshold).astype(np.uint8)
        labels = (np.isin(values, self.positive) if self.positive else values != 0).astype(np.uint8)
        labels[np.isin(values, self.ambiguous)] = Label.AMBIGUOUS
        labels[np.isin(values, self.ignore)] = Label.IGNORE
        return labels


def resized(labels: np.ndarray, size: int) -> np.ndarray:
    areas = np.zeros((len(Label), size, size), np.float32)
    for label in np.flatnonzero(np.bincount(labels.ravel())):
        region = Image.fromarray((labels == label).astype(np.float32))
        areas[label] = np.asarray(region.resize((size, size), Image.Resampling.BILINEAR))
    mask = areas.argmax(0).astype(np.uint8)
    if areas[Label.P].any() and not (mask == Label.P).any():
        mask.flat[areas[Label.P].argmax()] = Label.P  # a tiny lesion must not turn into a healthy image
    return mask


def compressed(labels: np.ndarray) -> bytes:
    np.savez_compressed(file := io.BytesIO(), labels=labels)
    return file.getvalue()


def decompressed(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))["labels"]


def summarise(content: bytes) -> MaskSummary:
    values, jpeg = _read(content)
    gray = _brightness(values)
    inner = gray[:-1, :-1]
    midtones = (inner >= 16) & (inner < 240)
    flat = midtones & (inner == gray[1:, :-1]) & (inner == gray[:-1, 1:])
    distinct = frozenset(() if jpeg else np.unique(values).tolist())
    return MaskSummary(values.shape, distinct, jpeg, int(gray.max()), int(midtones.sum()), int(flat.sum()))


def decide_encoding(masks: Sequence[MaskSummary], config: PackConfig, findings: Findings) -> MaskEncoding:
    exact = [mask for mask in masks if not mask.jpeg]
    values = set().union(*(mask.values for mask in exact))
    positive, ambiguous, ignore = (
        [_parse(text) for text in texts] for texts in (config.positive, config.ambiguous, config.ignore)
    )
    blurred = (
        len(values) > 4
        and 240 <= max(mask.brightest for mask in exact) <= 255
        and sum(mask.flat_midtones for mask in exact) <= 0.1 * sum(mask.midtones for mask in exact)
        and any(mask.midtones for mask in exact)
    )
    lossy = [mask for mask in masks if mask.jpeg or blurred]
    threshold = max((mask.brightest for mask in lossy), default=0) // 2 or 1
    if lossy:
        if positive or ambiguous or ignore:
            raise UserError(
                "JPEG or blurred masks have no exact values for positive=, ambiguous= or ignore= to name. "
                "Leave those keys out, or export the masks as PNG with one value per class."
            )
        findings.note(f"Masks: {len(lossy)} are JPEG or blurred, so values from {threshold} up are P.")
    if exact and not blurred:
        found = _listed(values)
        if positive and not values & set(positive):
            raise UserError(f"No mask has the value {_listed(set(positive))}. They hold {found}.")
        if 0 not in values and not positive:
            raise UserError(
                f"The masks hold {found} and no 0 for background. Name P's values with positive=."
            )
        if not ignore and _VOID not in positive + ambiguous and _has_void(exact, values):
            ignore = [_VOID]
        for value in values - {*ambiguous, *ignore}:
            findings.classes[_listed({value})] = int(value in positive if positive else value != 0)
        meanings = ((ambiguous, "ambiguous"), (ignore, "ignored"), (positive, "P"))
        decided = [f"{word}: {_listed(set(chosen))}" for chosen, word in meanings if chosen]
        decided.append("not-P: the rest" if positive else "not-P: 0; P: the rest")
        findings.note(f"Masks hold {found}. Read as {'; '.join(decided)}.")
    return MaskEncoding(positive, ambiguous, ignore, blurred, threshold)


def _listed(values: set[int]) -> str:
    names = [str(value) if value < _COLOUR else f"#{value - _COLOUR:06x}" for value in sorted(values)]
    return ", ".join(names) if len(names) <= 8 else f"{len(names)} values from {names[0]} to {names[-1]}"


def _has_void(masks: Sequence[MaskSummary], values: set[int]) -> bool:
    """255 beside small class numbers in one mask. A mix of 0/1 files and 0/255 files is not that."""
    small = max(values - {_VOID}, default=0) < 64
    return small and any(_VOID in mask.values and mask.values - {0, _VOID} for mask in masks)


def _parse(text: str) -> int:
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return int(_colour_values(np.array(list(bytes.fromhex(text[1:])))))
    if not re.fullmatch(r"-?\d+", text):
        raise UserError(
            f"With task=segment, '{text}' must be a mask's value or colour, such as 2 or #ff0000."
        )
    return int(text)


def _read(content: bytes) -> tuple[np.ndarray, bool]:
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
    values, alpha = _colour_values(colours[..., :3]), colours[..., 3]
    if image.mode == "P":
        # Indices are class numbers, unless an editor has ordered the palette so that 0 is no background.
        first = (image.getpalette() or [0, 0, 0])[:3]
        if not any(first) or (first != [255] * 3 and values.all()):
            return np.asarray(image).astype(np.int32), jpeg
    if not alpha.all():  # painted on a transparent layer, perhaps in black
        painted = alpha > alpha.max() // 2
        return np.where(painted, values if values[painted].any() else 255, 0), jpeg
    return values, jpeg


def _colour_values(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours, -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOUR + (red << 16) + (green << 8) + blue)


def _brightness(values: np.ndarray) -> np.ndarray:
    if values.max() < _COLOUR:
        return values
    return np.maximum.reduce([(values >> shift) & 255 for shift in (16, 8, 0)])
