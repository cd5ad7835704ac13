"""Augmentation of whole batches, on whichever device they are."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.config.train import AugmentConfig
from pnpscale.data.dataset import Label

DRAWS = 12  # random numbers used per sample


def augment(
    images: Tensor, masks: Tensor | None, draws: Tensor, config: AugmentConfig, size: int
) -> tuple[Tensor, Tensor | None]:
    """uint8 images to float ones of side `size` on the 0-1 scale; a smaller side makes a random crop.

    `draws` holds each sample's numbers, uniform in [-1, 1), so the result does not depend on its batch.
    """
    angle, zoom, aspect, flip, gamma, contrast, brightness, _ = draws[:, :8].T
    crop = size / images.shape[1]
    angle = angle * math.radians(config.rotation)
    height = crop * (1 + config.zoom) ** (zoom + aspect / 2)
    width = crop * (1 + config.zoom) ** (zoom - aspect / 2) * (flip.sign() if config.flip else 1)
    shift = draws[:, 8:10] * (1 - crop + 2 * config.shift * crop)
    rows = [
        width * angle.cos(),
        -height * angle.sin(),
        shift[:, 0],
        width * angle.sin(),
        height * angle.cos(),
        shift[:, 1],
    ]
    transforms = torch.stack(rows, 1).view(-1, 2, 3)
    side = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    # affine_grid, as a sum of a row and a column. A CPU is slow on a last axis of 2, so x and y interleave.
    columns = (transforms[:, None, :, 0] * side[:, None] + transforms[:, None, :, 2]).flatten(1)
    steps = transforms[:, :, 1].repeat(1, size)
    grid = torch.addcmul(columns[:, None], steps[:, None], side[:, None]).view(-1, size, size, 2)

    planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    pixels = functional.grid_sample(planes, grid, "bilinear", "border", False)
    factor = 1 + config.intensity
    pixels = pixels.clamp_min_(1e-4).log2_().mul_(_each(factor**gamma)).exp2_()
    mean, contrast = pixels.mean((1, 2, 3), keepdim=True), _each(factor**contrast)
    pixels.mul_(contrast).add_(mean * (1 - contrast) + _each(brightness * config.intensity / 4))
    if masks is not None:
        # Sampling pads with 0, so shift the values to make what lies outside the image IGNORE.
        shifted = masks[:, None].float() - Label.IGNORE
        masks = (functional.grid_sample(shifted, grid, "nearest", "zeros", False)[:, 0] + Label.IGNORE).byte()
    return pixels.clamp_(0, 1).permute(0, 2, 3, 1), masks


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]
