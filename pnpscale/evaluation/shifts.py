"""Changes that another scanner or camera might make, and cases with modalities taken away."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from pnpscale.data.batches import Batch
from pnpscale.data.dataset import Preprocessing
from pnpscale.data.modalities import without
from pnpscale.evaluation.held_out import Change


def _blur(sigma: float, images: Tensor, _: np.ndarray) -> Tensor:
    return torch.from_numpy(gaussian_filter(images.cpu().numpy(), (0, sigma, sigma, 0))).to(images)


def _noise(deviation: float, images: Tensor, numbers: np.ndarray) -> Tensor:
    noise = np.stack(
        [np.random.default_rng(number).normal(0, deviation, images.shape[1:]) for number in numbers]
    )
    return (images + torch.from_numpy(noise).to(images)).clamp(0, 1)


def _contrast(factor: float, images: Tensor, _: np.ndarray) -> Tensor:
    return images.mean((1, 2, 3), keepdim=True).lerp(images, factor).clamp(0, 1)


IMAGE_CHANGES = {
    "blur, σ 0.5 px": partial(_blur, 0.5),
    "blur, σ 1.5 px": partial(_blur, 1.5),
    "noise, σ 2%": partial(_noise, 0.02),
    "noise, σ 8%": partial(_noise, 0.08),
    "contrast × 0.6": partial(_contrast, 0.6),
    "contrast × 1.5": partial(_contrast, 1.5),
}


def image_shifts(preprocessing: Preprocessing) -> dict[str, Change | None]:
    changes = {name: partial(_of_images, change) for name, change in IMAGE_CHANGES.items()}
    return {"none": None, **changes} if preprocessing.channels else {}


def modality_shifts(preprocessing: Preprocessing) -> dict[str, Change | None]:
    modalities = preprocessing.modalities
    alone = {f"only the {name}": partial(only, preprocessing, name) for name in modalities}
    lacking = {f"all but the {name}": partial(_lacking, preprocessing, [name]) for name in modalities}
    return {"all": None, **alone, **(lacking if len(modalities) > 2 else {})} if len(modalities) > 1 else {}


def only(preprocessing: Preprocessing, modality: str, batch: Batch, numbers: np.ndarray) -> Batch:
    return _lacking(
        preprocessing, [name for name in preprocessing.modalities if name != modality], batch, numbers
    )


def _lacking(preprocessing: Preprocessing, modalities: list[str], batch: Batch, _: np.ndarray) -> Batch:
    assert preprocessing.rows
    for modality in modalities:
        batch = without(batch, len(preprocessing.rows.fields), modality)
    return batch


def _of_images(change: Callable[[Tensor, np.ndarray], Tensor], batch: Batch, numbers: np.ndarray) -> Batch:
    return batch | {"images": change(batch["images"], numbers)}
