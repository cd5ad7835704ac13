"""The numbers by which an image is compared with others. Stored models rely on their order."""

import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.model.encoder import averaging

THUMBNAIL, EDGE_GRID, EDGE_SCALES = 8, 4, (1, 2, 4)
GRAY_LEVELS = (-1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2)  # in deviations of the training pixels
FIXED_TRAITS = THUMBNAIL**2 + 2 * len(EDGE_SCALES) * EDGE_GRID**2 + len(GRAY_LEVELS)


def learned_traits(images: Tensor, maps: list[Tensor]) -> Tensor:
    """Each feature's mean, and the brightness, contrast and detail that the norms hide."""
    brightness = images.mean((1, 2), keepdim=True)
    changes = images - brightness, images[:, 1:] - images[:, :-1]
    sizes = [(change.abs().mean((1, 2)) + 1e-4).log() for change in changes]
    return torch.cat([brightness.flatten(1), *sizes, *(each.mean((1, 2)) for each in maps)], 1)


def fixed_traits(gray: Tensor) -> Tensor:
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
    rows, columns = (averaging(side, count, image.device) for side in image.shape[2:])
    return (rows @ image @ columns.T).flatten(1)
