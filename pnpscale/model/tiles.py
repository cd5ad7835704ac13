"""Images larger than the model's input, in overlapping tiles."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.data.batches import Batch
from pnpscale.model.operator import Operator, Outputs

OVERLAP = 0.25


def windows(size: int, tile: int) -> list[tuple[slice, slice, slice]]:
    """Indexes into samples × height × width that together cover it."""
    count = math.ceil((size - tile) / (tile * (1 - OVERLAP))) + 1
    spans = [slice(start, start + tile) for start in np.linspace(0, size - tile, count).round().astype(int)]
    return [(slice(None), rows, columns) for rows in spans for columns in spans]


def tiled_outputs(model: Operator, batch: Batch) -> Outputs:
    """With traits, and in fp32."""
    tile = model.architecture.size
    if "images" not in batch or batch["images"].shape[1] == tile:
        return Outputs(*(tensor.float() for tensor in model(batch, True)))
    # A tile knows least at its edges, so it counts least there.
    images, each = batch["images"], []
    ramp = torch.arange(1.0, tile + 1, device=images.device)
    ramp = torch.minimum(ramp, ramp.flip(0))
    weight = ramp[:, None] * ramp
    logits, weights = ramp.new_zeros(images.shape[:3]), ramp.new_zeros(1, *images.shape[1:3])
    for window in windows(images.shape[1], tile):
        own, *others = model({"images": images[window]}, True)
        logits[window] += own * weight
        weights[window] += weight
        each.append(others)
    return Outputs(logits / weights, *(torch.stack(kind).float().mean(0) for kind in zip(*each, strict=True)))


def at_size(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    """One image's logits at its file's size, as they are both judged and written."""
    return functional.interpolate(logits[None, None], shape, mode="bilinear", antialias=True)[0, 0]
