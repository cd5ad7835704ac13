"""A file's values, and the scale that turns them into 8 bits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from pnpscale.system.errors import UserError

MAX_PIXELS, MAX_BYTES = 64_000_000, 2**28  # of one image, decoded
TOO_LARGE = (
    f"it is past the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES >> 20} MiB; cut it into tiles"
)
VOLUME = "it is a volume or a sequence; give its slices, or give volumes as NIfTI files or DICOM series"
STRIP = 2**20  # values that are worked on at once
Range = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    """For all of a set's images that have more than 8 bits and no window of their own to go by."""

    black: float
    white: float
    by_depth: bool = False  # a DICOM file that states its depth goes by that instead


@dataclass(frozen=True)
class Picture:
    """Upright, and either an 8-bit image or an array with any channels last."""

    values: Image.Image | np.ndarray
    orientation: int = 1  # as EXIF gave it
    inverted: bool = False
    rescale: Callable[[np.ndarray], np.ndarray] = np.asarray
    curve: Callable[[np.ndarray], np.ndarray] | None = None  # the file's own window or table, onto 0-1
    window: Range | None = None
    depth: Range | None = None
    padding: Range | None = None  # of stored values
    is_ct: bool = False
    patient: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[:2] if isinstance(self.values, np.ndarray) else self.values.size[::-1]

    @property
    def needs_scale(self) -> bool:
        return isinstance(self.values, np.ndarray) and (self.is_ct or not self.curve)

    def extent(self) -> tuple[float, float, float]:
        """The least and the greatest value, and the greatest but for a few hot pixels."""
        lows, highs, sample = list[float](), list[float](), []
        for _, values, counted in self._strips():
            if (kept := values[counted]).size:
                lows, highs = [*lows, kept.min()], [*highs, kept.max()]
                sample.append(kept[:: max(kept.size // 2**14, 1)].copy())
        usual = np.quantile(np.concatenate(sample or [[0]]), 0.995, method="lower")
        return float(min(lows, default=0)), float(max(highs, default=0)), float(usual)

    def rendered(self, scale: Scale | None) -> Image.Image:
        """As 8-bit gray or RGB."""
        if not isinstance(self.values, np.ndarray):
            return self.values
        if scale is None and not self.window:
            values = self.rescale(self.values)
            pixels = _by_own_depth(self.curve(values) if self.curve else values)
            return Image.fromarray(255 - pixels if self.inverted else pixels)
        curve = self.curve
        if scale and self.needs_scale:
            curve = partial(
                _linear, self.depth if scale.by_depth and self.depth else (scale.black, scale.white)
            )
        assert curve
        pixels = np.empty(self.values.shape, np.uint8)
        for rows, values, counted in self._strips():
            gray = np.rint(np.nan_to_num(curve(values)) * 255)
            pixels[rows] = (255 - gray if self.inverted else gray) * (counted if scale else 1)
        return Image.fromarray(pixels)

    def _strips(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some rows, their values, and which of those are neither padding nor NaN."""
        stored = np.asarray(self.values)
        for start in range(0, len(stored), step := max(STRIP // stored[0].size, 1)):
            part = stored[start : start + step]
            values = self.rescale(part).astype(np.float64)
            padded = (part >= self.padding[0]) & (part <= self.padding[1]) if self.padding else False
            yield slice(start, start + step), values, np.isfinite(values) & ~np.asarray(padded)


def check_extent(pixels: int, frames: int, pixel_bytes: int = 1) -> None:
    if pixels > MAX_PIXELS or pixels * pixel_bytes > MAX_BYTES:
        raise UserError(TOO_LARGE)
    if frames > 1:
        raise UserError(VOLUME)


def from_array(array: np.ndarray, **facts: Any) -> Picture:
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "buif":
        raise UserError(f"an array of shape {array.shape} and type {array.dtype} is not a 2-D image")
    if array.ndim == 3:
        if array.shape[2] > 4:
            raise UserError(f"{VOLUME} (shape {array.shape}; channels, at most 4, come last)")
        array = array[..., 0] if array.shape[2] < 3 else array[..., :3]
    array = array.astype(np.uint8) * 255 if array.dtype == bool else array
    if array.dtype != np.uint8 or "rescale" in facts:
        return Picture(array, **facts)
    return Picture(Image.fromarray(255 - array if facts.get("inverted") else array), **facts)


def turned(array: np.ndarray, orientation: int) -> np.ndarray:
    """As EXIF's orientation says."""
    array = array.swapaxes(0, 1) if 5 <= orientation <= 8 else array
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _linear(ends: Range, values: np.ndarray) -> np.ndarray:
    return np.clip((values - ends[0]) / ((ends[1] - ends[0]) or 1), 0, 1)


def _by_own_depth(array: np.ndarray) -> np.ndarray:
    """Without a scale for the set, white is the top of the least depth that fits."""
    if array.dtype == np.uint8:
        return array
    values = array.astype(np.float32)  # the only copy, since an image may be huge
    values[~np.isfinite(values)] = 0
    black, white = min(float(values.min()), 0), float(values.max())
    if black == 0 and white <= 1 and array.dtype.kind in "bf":
        white = 1
    elif black == 0 and white < 2**16:
        depth = next(bits for bits in (8, 10, 12, 14, 16) if white < 2**bits)
        # An 8-bit picture that was widened, however dark it is.
        widened = (step for step in (257, 256) if depth > 8 and not any((row % step).any() for row in values))
        white = 255 * next(widened, (2**depth - 1) / 255)
    values -= black
    values *= 255 / ((white - black) or 1)
    return np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)
