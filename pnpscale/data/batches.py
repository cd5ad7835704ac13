"""One rank's share of training and evaluation batches, as tensors on its device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pnpscale.data.order import nth_part, training_samples
from pnpscale.data.reader import Arrays, Decoder, SplitReader
from pnpscale.data.subset import Subset
from pnpscale.decode.labels import Label
from pnpscale.system.devices import prefetched

# Tensors with a row per case: those of each input's layout, and `labels`, a `Label` or a mask of them.
Batch = dict[str, Tensor]
Draws = Callable[[int], Tensor]  # so many numbers for each case of a batch, uniform in [-1, 1)
SORTED_AT_ONCE = 2048  # texts


def training_batches(
    reader: SplitReader | Subset,
    steps: range,
    augmented: Callable[[Batch, Draws], Batch],
    *,
    batch_size: int,
    seed: int,
    slots: slice,
    device: torch.device,
) -> Iterator[Batch]:
    """For each step, the cases in `slots` of its batch."""

    def draws(random: np.random.Generator, count: int) -> Tensor:
        own = torch.from_numpy(random.uniform(-1, 1, (batch_size, count)).astype(np.float32)[slots])
        return own.to(device, non_blocking=True)

    samples = (training_samples(len(reader), batch_size, seed, step)[slots] for step in steps)
    seeds = (np.random.default_rng([seed, step, 5]).integers(2**62, size=batch_size)[slots] for step in steps)
    for step, batch in zip(steps, _on_device(reader, samples, device, seeds), strict=True):
        yield augmented(batch, partial(draws, np.random.default_rng([seed, step, 1])))


def evaluation_batches(
    reader: SplitReader | Subset,
    samples: np.ndarray,
    *,
    batch_size: int,
    rank: int,
    ranks: int,
    device: torch.device,
    patches: bool = False,
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Sample numbers and their cases. Over all ranks, each sample comes once.

    Every rank gets the same number of batches, as ZeRO stage 3 needs. Where it has no sample left, a batch
    has no numbers and holds one case whose labels are IGNORE.
    With `patches`, a volume always gives the same one.
    """
    batch_size = 1 if reader.in_patches and not patches else batch_size
    count = -(-len(samples) // (batch_size * ranks))
    mine = samples[nth_part(len(samples), rank, ranks)]
    if all(decoder.sorts_by_length for decoder in reader.decoders):
        mine = mine[np.lexsort((reader.index["row"]["size"][mine], np.arange(len(mine)) // SORTED_AT_ONCE))]
    batches = [mine[nth_part(len(mine), batch, count)] for batch in range(count)]
    filled = [numbers if len(numbers) else samples[:1] for numbers in batches]
    for numbers, batch in zip(
        batches, _on_device(reader, filled, device, filled if patches else None), strict=True
    ):
        if not len(numbers):
            batch["labels"] = torch.full_like(batch["labels"], Label.IGNORE)
        yield numbers, batch


def trimmed(decoders: Sequence[Decoder], arrays: Arrays) -> Arrays:
    for decoder in decoders:
        arrays = decoder.trimmed(arrays)
    return arrays


def _on_device(
    reader: SplitReader | Subset,
    samples: Iterable[np.ndarray],
    device: torch.device,
    seeds: Iterable[np.ndarray] | None,
) -> Iterator[Batch]:
    return prefetched(map(partial(trimmed, reader.decoders), reader.stream(samples, seeds)), device)
