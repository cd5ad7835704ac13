"""The shape that a set's images are stored at."""

import contextlib
import math
from typing import Any

import numpy as np

from pnpscale.decode.images import decode
from pnpscale.decode.masks import brightness, read_mask
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.scan import content_of
from pnpscale.system.errors import UserError

SAMPLE, USUAL_SIDE, LARGEST_SIDE = 48, 224, 1024
LEAST_THICKNESS = 3  # pixels that a mask's structures keep


def decide_shape(items: list[Item], given: Any, findings: Findings) -> list[int]:
    """From images that are spread evenly over the set."""
    if given is not None:
        shape = list(given) if isinstance(given, list) else [given] * 2
        if len(shape) != 2 or not all(isinstance(side, int) for side in shape):
            raise UserError(f"size={given} is not allowed: give a side, or [HEIGHT,WIDTH].")
        return shape
    shapes, thinness = [], []
    for item in items[:: max(len(items) // SAMPLE, 1)]:
        with contextlib.suppress(UserError):  # reading them all will report it
            shapes.append(own := decode(content_of(item)).shape)
            masks = (read_mask(file.read()) for file in item.masks[:1])
            thinness += [
                _thinness(brightness(values), jpeg) * math.sqrt(math.prod(own)) for values, jpeg, _ in masks
            ]
    if not shapes:
        return [USUAL_SIDE] * 2
    heights, widths = np.transpose(shapes)
    side, aspect = np.median(np.sqrt(heights * widths)), np.median(widths / heights)
    wanted = min(max(USUAL_SIDE, LEAST_THICKNESS * np.quantile(thinness or [0], 0.75)), LARGEST_SIDE, side)
    shape = [int(np.clip(round(wanted * aspect**power), 8, 2048)) for power in (-0.5, 0.5)]
    findings.note(f"Images are stored at size=[{shape[0]},{shape[1]}].")
    return shape


def _thinness(mask: np.ndarray, jpeg: bool) -> float:
    """One over the thickness of its regions: their outline over twice their area."""
    inside = mask > (mask.max() // 2 if jpeg or mask.max() > 127 else 0)
    outline = np.count_nonzero(inside[1:] != inside[:-1]) + np.count_nonzero(inside[:, 1:] != inside[:, :-1])
    return int(outline) / max(2 * int(inside.sum()), 1)
