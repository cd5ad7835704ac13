"""Changes that another scanner or camera might make, to images on the 0-1 scale."""

from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor


def _blur(sigma: float, images: Tensor, _: np.ndarray) -> Tensor:
    return torch.from_numpy(gaussian_filter(images.cpu().numpy(), (0, sigma, sigma, 0))).to(images)


def _noise(deviation: float, images: Tensor, numbers: np.ndarray) -> Tensor:
    noise = np.stack(
        [np.random.default_rng(number).normal(0, deviation, images.shape[1:]) for number in numbers]
    )
    return (images + torch.from_numpy(noise).to(images)).clamp(0, 1)


def _contrast(factor: float, images: Tensor, _: np.ndarray) -> Tensor:
    return images.mean((1, 2, 3), keepdim=True).lerp(images, factor).clamp(0, 1)


SHIFTS = {
    "none": None,
    "blur, σ 0.5 px": partial(_blur, 0.5),
    "blur, σ 1.5 px": partial(_blur, 1.5),
    "noise, σ 2%": partial(_noise, 0.02),
    "noise, σ 8%": partial(_noise, 0.08),
    "contrast × 0.6": partial(_contrast, 0.6),
    "contrast × 1.5": partial(_contrast, 1.5),
}
