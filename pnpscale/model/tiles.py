"""Images larger than the model's input, in overlapping tiles."""

import math

import numpy as np
import torch
from torch import Tensor

from pnpscale.model.operator import Operator

OVERLAP = 0.25


def windows(size: int, tile: int) -> list[tuple[slice, slice, slice]]:
    """Indexes into samples × height × width that together cover it."""
    count = math.ceil((size - tile) / (tile * (1 - OVERLAP))) + 1
    spans = [slice(start, start + tile) for start in np.linspace(0, size - tile, count).round().astype(int)]
    return [(slice(None), rows, columns) for rows in spans for columns in spans]


def tiled_logits(model: Operator, images: Tensor) -> Tensor:
    size, tile = images.shape[1], model.architecture.size
    if size == tile:
        return model(images).float()
    # A tile knows least at its edges, so it counts least there.
    ramp = torch.arange(1.0, tile + 1, device=images.device)
    ramp = torch.minimum(ramp, ramp.flip(0))
    weight = ramp[:, None] * ramp
    logits, weights = ramp.new_zeros(images.shape[:3]), ramp.new_zeros(1, size, size)
    for window in windows(size, tile):
        logits[window] += model(images[window]) * weight
        weights[window] += weight
    return logits / weights
