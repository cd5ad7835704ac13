"""Augmentation of whole batches, on whichever device they are."""

import math
from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from pnpscale.config.train import AugmentConfig
from pnpscale.decode.labels import Label
from pnpscale.model.architecture import Shape

DRAWS = 9  # random numbers drawn per sample
CPU_PIXELS = 2**17  # taken at a time, so that the passes over them stay in the cache


def augment(
    images: Tensor, masks: Tensor | None, draws: Tensor, config: AugmentConfig, shape: Shape
) -> tuple[Tensor, Tensor | None]:
    """uint8 images to float ones of that `shape` on the 0-1 scale; a smaller shape makes a random crop.

    `draws` holds each sample's numbers, uniform in [-1, 1), so the result does not depend on its batch.
    Pixels are copied, not interpolated: smoothing would make training images unlike those predicted on.
    """
    count, rows, columns, channels = images.shape
    across, down = _coordinates(draws[:, :6], config, shape, [rows, columns])
    pixels = torch.empty(count, math.prod(shape) * channels, device=images.device)
    moved = None if masks is None else masks.new_empty(*masks.shape[:-2], *shape)
    at_once = count if images.is_cuda else max(CPU_PIXELS // math.prod(shape), 1)
    for start in range(0, count, at_once):
        part = slice(start, start + at_once)
        wanted = (across[part, :, None] + down[part, :, :, None]).int()
        x, y = wanted[:, 0].clamp(0, columns - 1), wanted[:, 1].clamp(0, rows - 1)
        first_rows = torch.arange(len(x), dtype=torch.int32, device=images.device)[:, None, None] * rows
        places = (y + first_rows).mul_(columns).add_(x).flatten()
        _retone(pixels[part].copy_(_take(images[part], places).view(len(x), -1)), draws[part, 6:], config)
        if masks is not None and moved is not None:
            by_question = masks[part].reshape(len(x), -1, rows, columns).movedim(1, -1)
            labels = _take(by_question, places).view(len(x), *shape, -1).movedim(-1, 1)
            outside = (wanted[:, 0] != x) | (wanted[:, 1] != y)
            moved[part] = labels.masked_fill_(outside[:, None], Label.IGNORE).reshape_as(moved[part])
    return pixels.view(count, *shape, channels), moved


def _coordinates(draws: Tensor, config: AugmentConfig, shape: Shape, stored: Shape) -> tuple[Tensor, Tensor]:
    """The source x and y of an output pixel, as a part for its column plus a part for its row."""
    angle, zoom, aspect, flip = draws[:, :4].T
    angle = angle * math.radians(config.rotation)
    height = (1 + config.zoom) ** (zoom + aspect / 2)
    width = (1 + config.zoom) ** (zoom - aspect / 2) * (flip.sign() if config.flip else 1)
    axes = zip(draws[:, 4:6].T, shape[::-1], stored[::-1], strict=True)
    centre = torch.stack(
        [side / 2 + draw * ((side - size) / 2 + config.shift * size) for draw, size, side in axes], 1
    )
    rows, columns = (torch.arange(size, device=draws.device) + (1 - size) / 2 for size in shape)
    across = torch.stack([width * angle.cos(), width * angle.sin()], 1)
    down = torch.stack([-height * angle.sin(), height * angle.cos()], 1)
    return across[..., None] * columns + centre[..., None], down[..., None] * rows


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


def _blur(sigma: float, images: Tensor, _: np.ndarray) -> Tensor:
    return torch.from_numpy(gaussian_filter(images.cpu().numpy(), (0, sigma, sigma, 0))).to(images)


def _noise(deviation: float, images: Tensor, numbers: np.ndarray) -> Tensor:
    noise = np.stack(
        [np.random.default_rng(number).normal(0, deviation, images.shape[1:]) for number in numbers]
    )
    return (images + torch.from_numpy(noise).to(images)).clamp(0, 1)


def _contrast(factor: float, images: Tensor, _: np.ndarray) -> Tensor:
    return images.mean((1, 2, 3), keepdim=True).lerp(images, factor).clamp(0, 1)


# What another scanner or camera might do.
IMAGE_CHANGES = {
    "blur, σ 0.5 px": partial(_blur, 0.5),
    "blur, σ 1.5 px": partial(_blur, 1.5),
    "noise, σ 2%": partial(_noise, 0.02),
    "noise, σ 8%": partial(_noise, 0.08),
    "contrast × 0.6": partial(_contrast, 0.6),
    "contrast × 1.5": partial(_contrast, 1.5),
}
