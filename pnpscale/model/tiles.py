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


def tiled_outputs(model: Operator, images: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and traits, in fp32."""
    size, tile = images.shape[1], model.architecture.size
    if size == tile:
        logits, traits = model(images, True)
        return logits.float(), traits.float()
    # A tile knows least at its edges, so it counts least there.
    ramp = torch.arange(1.0, tile + 1, device=images.device)
    ramp = torch.minimum(ramp, ramp.flip(0))
    weight = ramp[:, None] * ramp
    logits, weights, each = ramp.new_zeros(images.shape[:3]), ramp.new_zeros(1, size, size), []
    for window in windows(size, tile):
        own, traits = model(images[window], True)
        logits[window] += own * weight
        weights[window] += weight
        each.append(traits.float())
    return logits / weights, torch.stack(each).mean(0)
