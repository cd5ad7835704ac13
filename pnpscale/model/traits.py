"""The numbers by which a case is compared with those that a model has seen. NaN stands for what it lacks.

In order: what the tokenizer sees, two numbers for a row, an image's look, and each column's own. Stored
models rely on that order, so new traits go last within the last two parts.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.data.batches import Batch
from pnpscale.data.encoding import FIRST_UNKNOWN
from pnpscale.data.modalities import present_tokens
from pnpscale.model.architecture import Architecture

ORDINARY = 1.0  # no scaled number below this is strange
THUMBNAIL, EDGE_GRID, EDGE_SCALES = 8, 4, (1, 2, 4)
GRAY_LEVELS = (-1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2)  # in deviations of the training pixels
LOOK_TRAITS = THUMBNAIL**2 + 2 * len(EDGE_SCALES) * EDGE_GRID**2 + len(GRAY_LEVELS)
PER_FIELD, PER_ROW = 3, 3


def traits_of(architecture: Architecture, batch: Batch, maps: list[Tensor]) -> Tensor:
    seen, look, columns = [], [], []
    if "images" in batch:
        absent = ~batch["pictured"][:, None] if "pictured" in batch else None
        own = _tokenizers_view(batch["images"], maps), _look(batch["images"].float().mean(3)[:, None])
        first, second = (each if absent is None else each.masked_fill(absent, torch.nan) for each in own)
        seen, look = [first], [second]
    if rows := architecture.rows:
        # The most extreme number. Correlations between fields would make each missing value look strange.
        is_known = batch["symbols"][:, : rows.fields] >= FIRST_UNKNOWN + rows.fields
        numbers = functional.pad(batch["values"][:, : rows.fields].abs() * is_known, (0, 1))
        anything = torch.cat(list(present_tokens(batch, rows.fields).values()), 1).any(1, keepdim=True)
        seen += [numbers.amax(1, keepdim=True).clamp_min(ORDINARY), anything]
        columns = _columns(batch, rows.fields)
    return torch.cat([each.float() for each in (*seen, *look, *columns)], 1)


def column_traits(architecture: Architecture) -> int:
    """How many there are, at the end."""
    return PER_FIELD * architecture.rows.fields + PER_ROW if architecture.rows else 0


def _tokenizers_view(images: Tensor, maps: list[Tensor]) -> Tensor:
    """Each feature's mean, and the brightness, contrast and detail that the norms hide."""
    brightness = images.mean((1, 2), keepdim=True)
    changes = images - brightness, images[:, 1:] - images[:, :-1]
    sizes = [(change.abs().mean((1, 2)) + 1e-4).log() for change in changes]
    return torch.cat([brightness.flatten(1), *sizes, *(each.mean((1, 2)) for each in maps)], 1)


def _look(gray: Tensor) -> Tensor:
    """Layout, edges and gray levels. Nothing here is learned, so a shortcut cannot blind it."""
    centred = gray - gray.mean((2, 3), keepdim=True)
    even = centred / (centred.square().mean((2, 3), keepdim=True).sqrt() + 0.05)
    edges = []
    for scale in EDGE_SCALES:
        small = functional.avg_pool2d(even, scale)
        steps = small[:, :, 1:] - small[:, :, :-1], small[..., 1:] - small[..., :-1]
        edges += [(_cells(step.abs(), EDGE_GRID) + 0.03).log() for step in steps]
    levels = [((gray > level).float().mean((2, 3)) + 0.02).sqrt() for level in GRAY_LEVELS]
    return torch.cat([_cells(even, THUMBNAIL), *edges, *levels], 1)


def _cells(image: Tensor, count: int) -> Tensor:
    """Means over a grid, as two matrix products, which ONNX takes at any size."""

    def averaging(length: int) -> Tensor:
        cells, pixels = (torch.arange(each, device=image.device) for each in (count, length))
        inside = ((pixels + 1) * count > cells[:, None] * length) & (
            pixels * count < (cells[:, None] + 1) * length
        )
        return inside.float() / inside.sum(1, keepdim=True)

    return (averaging(image.shape[2]) @ image @ averaging(image.shape[3]).T).flatten(1)


def _columns(batch: Batch, fields: int) -> list[Tensor]:
    """For each field its number or category, whether it is empty, and whether its spelling is unknown.

    `RowEncoding.trait_names` follows this order.
    """
    missing = max(fields - batch["symbols"].shape[1], 0)  # a batch is cut after its last symbol
    symbols, values = (functional.pad(batch[name], (0, missing)) for name in ("symbols", "values"))
    unknown, words = symbols[:, :fields] < FIRST_UNKNOWN + fields, symbols[:, fields:].float()
    misspelled = unknown & (values[:, :fields] != 0)
    content = (symbols[:, :fields] + values[:, :fields].float()).masked_fill(unknown, torch.nan)
    length = (words > 0).sum(1, keepdim=True)
    # Subwords are numbered by how common they are, so another language has another mean.
    wording = (words.log1p().sum(1, keepdim=True) / length.clamp_min(1)).masked_fill(length == 0, torch.nan)
    pictured = batch["pictured"][:, None] if "pictured" in batch else length * 0
    return [content, unknown & ~misspelled, misspelled, length.float().log1p(), wording, pictured]


def views_of(logits: Tensor, traits: Tensor) -> np.ndarray:
    """For the test of a shift. A mask is represented by its most likely pixel."""
    return torch.column_stack([logits.reshape(len(logits), -1).amax(1), traits]).cpu().numpy()
