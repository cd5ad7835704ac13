"""Augmentation of whole batches, on whichever device they are."""

import math

import torch
from torch import Tensor

from pnpscale.config.train import AugmentConfig
from pnpscale.data.dataset import Label

DRAWS = 9  # random numbers drawn per sample
CPU_PIXELS = 2**17  # taken at a time, so that the passes over them stay in the cache


def augment(
    images: Tensor, masks: Tensor | None, draws: Tensor, config: AugmentConfig, size: int
) -> tuple[Tensor, Tensor | None]:
    """uint8 images to float ones of side `size` on the 0-1 scale; a smaller side makes a random crop.

    `draws` holds each sample's numbers, uniform in [-1, 1), so the result does not depend on its batch.
    Pixels are copied, not interpolated: smoothing would make training images unlike those predicted on.
    """
    count, side, _, channels = images.shape
    across, down = _coordinates(draws[:, :6], config, size, side)
    pixels = torch.empty(count, size * size * channels, device=images.device)
    moved = None if masks is None else masks.new_empty(count, size, size)
    at_once = count if images.is_cuda else max(CPU_PIXELS // size**2, 1)
    for start in range(0, count, at_once):
        part = slice(start, start + at_once)
        wanted = (across[part, :, None] + down[part, :, :, None]).int()
        inside = wanted.clamp(0, side - 1)
        first_rows = torch.arange(len(inside), dtype=torch.int32, device=images.device)[:, None, None] * side
        places = (inside[:, 1] + first_rows).mul_(side).add_(inside[:, 0]).flatten()
        _retone(
            pixels[part].copy_(_take(images[part], places).view(len(inside), -1)), draws[part, 6:], config
        )
        if masks is not None and moved is not None:
            labels = _take(masks[part, ..., None], places).view(-1, size, size)
            moved[part] = labels.masked_fill_((wanted != inside).any(1), Label.IGNORE)
    return pixels.view(count, size, size, channels), moved


def _coordinates(draws: Tensor, config: AugmentConfig, size: int, side: int) -> tuple[Tensor, Tensor]:
    """The source x and y of an output pixel, as a part for its column plus a part for its row."""
    angle, zoom, aspect, flip = draws[:, :4].T
    angle = angle * math.radians(config.rotation)
    height = (1 + config.zoom) ** (zoom + aspect / 2)
    width = (1 + config.zoom) ** (zoom - aspect / 2) * (flip.sign() if config.flip else 1)
    centre = side / 2 + draws[:, 4:6] * ((side - size) / 2 + config.shift * size)
    offsets = torch.arange(size, device=draws.device) + (1 - size) / 2
    across = torch.stack([width * angle.cos(), width * angle.sin()], 1)
    down = torch.stack([-height * angle.sin(), height * angle.cos()], 1)
    return across[..., None] * offsets + centre[..., None], down[..., None] * offsets


def _retone(values: Tensor, draws: Tensor, config: AugmentConfig) -> None:
    """From the 0-255 scale to 0-1, in place, with random midtones, contrast and brightness."""
    midtones, contrast, brightness = draws.T[..., None]
    bend, contrast = 1.25 * config.intensity * midtones, (1 + config.intensity) ** contrast
    offset = values.mean(1, keepdim=True) / 255 * (1 - contrast) + brightness * config.intensity / 4
    # The parabola x + bend·x·(1 − x) is close to a gamma curve, at a fraction of its cost.
    slope = (values * (-contrast * bend / 255**2)).add_(contrast * (1 + bend) / 255)
    values.mul_(slope).add_(offset).clamp_(0, 1)


def _take(images: Tensor, places: Tensor) -> Tensor:
    return images.flatten(0, 2).squeeze(1).index_select(0, places)
