"""One rank's share of training and evaluation batches, as tensors on its device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pnpscale.config.pretrain import VIEWS
from pnpscale.config.train import AugmentConfig
from pnpscale.data.augment import DRAWS, augment
from pnpscale.data.dataset import Label
from pnpscale.data.modalities import augment_rows
from pnpscale.data.order import share, training_samples
from pnpscale.data.reader import Arrays, SplitReader
from pnpscale.data.subset import Subset
from pnpscale.devices import prefetched, sent, staged

# Tensors with a row per case. Which are there depends on the data:
#   images    height × width × channels, on the 0-1 scale
#   symbols   an id per field and subword, or 0 for padding; see data/encoding.py
#   values    a number for each of those
#   pictured  beside both images and symbols: whether the case has an image
#   labels    a `Label`, or a mask of them
#   crops     in pretraining, small views of the image. There, all inputs have an axis of views second.
Batch = dict[str, Tensor]
SORTED_AT_ONCE = 2048  # texts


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
    crops: int | None = None,
) -> Iterator[Batch]:
    """For each step, the augmented cases in `slots` of its batch. Giving `crops` makes views, to pretrain."""
    samples = (training_samples(len(reader), batch_size, seed, step)[slots] for step in steps)
    rows = reader.preprocessing.rows

    def view(batch: Batch, side: int, random: np.random.Generator) -> Batch:
        def draws(count: int) -> Tensor:
            own = torch.from_numpy(random.uniform(-1, 1, (batch_size, count)).astype(np.float32)[slots])
            return own.to(device, non_blocking=True)

        changed = dict(batch)
        if "images" in batch:
            masks = batch["labels"] if batch["labels"].ndim > 1 else None
            changed["images"], masks = augment(batch["images"], masks, draws(DRAWS), augmentation, side)
            changed["labels"] = batch["labels"] if masks is None else masks
        if rows:
            changed = augment_rows(changed, rows, draws, augmentation, len(reader))
        return changed

    for step, batch in zip(steps, prefetched(map(_members, reader.stream(samples)), device), strict=True):
        random = np.random.default_rng([seed, step, 1])
        if crops is None:
            yield view(batch, size, random)
            continue
        views = [view(batch, size, random) for _ in range(VIEWS)]
        stacked = {name: torch.stack([each[name] for each in views], 1) for name in batch if name != "labels"}
        if small := [view(batch, size // 2, random)["images"] for _ in range(crops)]:
            stacked["crops"] = torch.stack(small, 1)
        yield stacked


def evaluation_batches(
    reader: SplitReader | Subset,
    samples: np.ndarray,
    *,
    batch_size: int,
    rank: int,
    ranks: int,
    device: torch.device,
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Sample numbers and their cases. Over all ranks, each sample comes once.

    Every rank gets the same number of batches, as ZeRO stage 3 needs. Where it has no sample left, a batch
    has no numbers and holds one case whose labels are IGNORE.
    """
    count = -(-len(samples) // (batch_size * ranks))
    mine = samples[share(len(samples), rank, ranks)]
    if reader.preprocessing.sorts_by_length:
        mine = mine[np.lexsort((reader.index["row"]["size"][mine], np.arange(len(mine)) // SORTED_AT_ONCE))]
    batches = [mine[share(len(mine), batch, count)] for batch in range(count)]
    arrays = reader.stream(numbers if len(numbers) else samples[:1] for numbers in batches)
    for numbers, batch in zip(batches, prefetched(map(_members, arrays), device), strict=True):
        if not len(numbers):
            batch["labels"] = torch.full_like(batch["labels"], Label.IGNORE)
        yield numbers, on_unit_scale(batch)


def as_batch(inputs: dict[str, np.ndarray], device: torch.device) -> Batch:
    return sent(staged(_trimmed(inputs), device), device)


def on_unit_scale(batch: Batch) -> Batch:
    return batch | ({"images": batch["images"] / 255} if "images" in batch else {})


def _members(arrays: Arrays) -> dict[str, np.ndarray]:
    return _trimmed(arrays.inputs) | {"labels": arrays.labels if arrays.masks is None else arrays.masks}


def _trimmed(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without the padding that all of the cases have."""
    if "symbols" not in inputs:
        return inputs
    used = np.flatnonzero(inputs["symbols"].any(0)).max(initial=0) + 1
    return inputs | {name: inputs[name][:, :used].copy() for name in ("symbols", "values")}
