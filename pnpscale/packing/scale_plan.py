"""One scale for a set's images of more than 8 bits."""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from pnpscale.decode.pixels import Range, Scale
from pnpscale.packing.items import Findings
from pnpscale.system.errors import UserError

DEPTHS = (1, 255, 1023, 4095, 16383, 65535)


@dataclass(frozen=True)
class Brightness:
    """Of an image that needs a scale."""

    low: float
    high: float
    usual_high: float
    window: Range | None
    depth: Range | None


def decide_scale(images: list[Brightness], others: int, given: list[str], findings: Findings) -> Scale | None:
    """`others` is how many images need no scale."""
    if given == ["each"] or not (images or given):
        return None
    if given:
        return _parsed(given)
    if windows := Counter(each.window for each in images if each.window):
        scale, source = Scale(*windows.most_common(1)[0][0]), "their most common window"
    else:
        scale, source = Scale(*_range(images)), "the whole set's values"
    shares = [each.high / each.depth[1] for each in images if each.depth]
    # Some devices state a depth of which they use very little.
    if len(shares) == len(images) and max(shares) > 1 / 8:
        black, white = Counter(each.depth for each in images if each.depth).most_common(1)[0][0]
        findings.note(f"{len(images)} DICOM images without a window go by the depth that they state.")
        return Scale(black, white, by_depth=True)
    levels = np.array([255 * (each.high - each.low) / (scale.white - scale.black) for each in images])
    if not windows and ((levels > 0) & (levels < 4)).mean() > 0.1:
        if others > len(images):  # a collection from many sources, with no scale in common
            findings.warn(
                f"{len(images)} images of more than 8 bits differ in depth, and each goes by its own."
            )
            return None
        raise UserError(
            f"The images' values reach {scale.white:g}, but many span less than a sixtieth of that, "
            "so they seem "
            "to be on different scales. Give intensity=each to scale each by its own depth, "
            "or intensity=[BLACK,WHITE]."
        )
    findings.note(
        f"{len(images)} images have more than 8 bits. By {source}, "
        f"{scale.black:g} is black and {scale.white:g} is white. intensity= changes that."
    )
    return scale


def _range(images: list[Brightness]) -> Range:
    low, high = min(each.low for each in images), max(each.high for each in images)
    usual = max(each.usual_high for each in images)
    # Hot pixels are clipped. Where images are nearly empty, their few bright pixels are what counts.
    if usual > np.median([each.low for each in images]) and high - low > 8 * (usual - low):
        high = max(usual, float(np.median([each.high for each in images])))
    if not 0 <= low <= high / 4:
        return low, high if high > low else low + 1
    # Where the values nearly fill a usual depth, another set from that source gets the same scale.
    return 0, next((depth for depth in DEPTHS if depth / 2 < high <= depth * 1.001), high or 1)


def _parsed(given: list[str]) -> Scale:
    with contextlib.suppress(ValueError):
        black, white = map(float, given)
        if -math.inf < black < white < math.inf:
            return Scale(black, white)
    raise UserError("intensity must be each, or the values of black and white, as in intensity=[-160,240].")
