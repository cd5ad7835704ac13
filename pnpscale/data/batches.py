"""One rank's share of training and evaluation batches, as tensors on its device."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pnpscale.config.train import AugmentConfig
from pnpscale.data.augment import DRAWS, augment
from pnpscale.data.dataset import Label
from pnpscale.data.order import share, training_samples
from pnpscale.data.reader import Arrays, SplitReader
from pnpscale.data.subset import Subset


def training_batches(
    reader: SplitReader | Subset,
    steps: range,
    *,
    batch_size: int,
    seed: int,
    slots: slice,
    augmentation: AugmentConfig,
    size: int,
    device: torch.device,
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each step, the augmented images (0-1 scale) and the labels or masks in `slots` of its batch."""
    samples = (training_samples(len(reader), batch_size, seed, step)[slots] for step in steps)
    for step, arrays in zip(steps, reader.stream(samples), strict=True):
        draws = np.random.default_rng([seed, step, 1]).uniform(-1, 1, (batch_size, DRAWS)).astype(np.float32)
        images, labels = _tensors(arrays, device)
        masks = None if arrays.masks is None else labels
        images, masks = augment(images, masks, _move(draws[slots], device), augmentation, size)
        yield images, labels if masks is None else masks


def evaluation_batches(
    reader: SplitReader | Subset,
    samples: np.ndarray,
    *,
    batch_size: int,
    rank: int,
    ranks: int,
    device: torch.device,
) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
    """Sample numbers, images and labels. Over all ranks, each sample comes once.

    Every rank gets the same number of batches, as ZeRO stage 3 needs. Where it has no sample left, a batch
    has no numbers and holds one image whose labels are IGNORE.
    """
    count = -(-len(samples) // (batch_size * ranks))
    mine = samples[share(len(samples), rank, ranks)]
    batches, to_read = itertools.tee(mine[share(len(mine), batch, count)] for batch in range(count))
    for numbers, arrays in zip(
        batches, reader.stream(n if len(n) else samples[:1] for n in to_read), strict=True
    ):
        images, labels = _tensors(arrays, device)
        yield numbers, images / 255, labels if len(numbers) else torch.full_like(labels, Label.IGNORE)


def _tensors(arrays: Arrays, device: torch.device) -> tuple[Tensor, Tensor]:
    return _move(arrays.images, device), _move(
        arrays.labels if arrays.masks is None else arrays.masks, device
    )


def _move(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
