"""A batch to fp32 logits and traits: by one pass of an operator, or in overlapping tiles."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from pnpscale.data.batches import Batch
from pnpscale.inputs.combined import Inputs
from pnpscale.model.architecture import Shape
from pnpscale.model.operator import Operator, Outputs
from pnpscale.system import ranks

OVERLAP = 0.25


class Scorer:
    def __init__(self, model: Operator, inputs: Inputs) -> None:
        self.model, self._inputs = model, inputs

    def __call__(self, batch: Batch, with_traits: bool = True) -> Outputs:
        """`batch` has been scaled."""
        return Outputs(*(tensor.float() for tensor in self.model(next(self.pieces(batch)), with_traits)))

    def pieces(self, batch: Batch) -> Iterator[Batch]:
        """What the operator itself is given. A scan's tiles would not all fit in memory."""
        for at, part in enumerate(self._cut(batch)):
            yield self._inputs.normalised(self._inputs.encoded(part, at), self.model.dtype)

    def _cut(self, batch: Batch) -> list[Batch]:
        return [batch]

    @property
    def passes(self) -> int:
        return 1


class TiledScorer(Scorer):
    """For images that are larger than the `tile` that the model takes."""

    def __init__(self, model: Operator, inputs: Inputs, tile: Shape) -> None:
        super().__init__(model, inputs)
        self._tile = tile

    def __call__(self, batch: Batch, with_traits: bool = True) -> Outputs:
        # A tile knows least at its edges, so it counts least there.
        ramps = (torch.arange(1.0, side + 1, device=self.model.device) for side in self._tile)
        weight = torch.stack(
            torch.meshgrid(*(ramp.minimum(ramp.flip(0)) for ramp in ramps), indexing="ij")
        ).prod(0)
        batch, inside = self._padded(batch)
        shape = batch["images"].shape[1:-1]
        logits, weights, each = None, weight.new_zeros(shape), []
        windows = self._windows(shape)
        spare = max(ranks.gather(len(windows))) - len(windows)
        for window, piece in zip(windows, self.pieces(batch), strict=True):
            own, *others = self.model(piece, with_traits)
            logits = weight.new_zeros(*own.shape[:2], *shape) if logits is None else logits
            logits[:, :, *window] += own * weight
            weights[window] += weight
            each.append(others)
        for _ in range(spare):  # all ranks must make as many passes, since ZeRO-3 gathers weights in each
            self.model(piece, with_traits)
        assert logits is not None
        features, traits, peaks = (torch.stack(kind).float() for kind in zip(*each, strict=True))
        return Outputs(logits.div_(weights)[:, :, *inside], features.mean(0), traits.mean(0), peaks.amax(0))

    def _padded(self, batch: Batch) -> tuple[Batch, list[slice]]:
        """A volume may be smaller than a tile. Also returns where it lies."""
        shape = batch["images"].shape[1:-1]
        lacking = [max(tile - side, 0) for tile, side in zip(self._tile, shape, strict=True)]
        inside = [slice(each // 2, each // 2 + side) for each, side in zip(lacking, shape, strict=True)]
        padding = [end for each in reversed(lacking) for end in (each // 2, each - each // 2)]
        padded = {"images": functional.pad(batch["images"], [0, 0, *padding])} if any(lacking) else batch
        return padded, inside

    def _windows(self, shape: Sequence[int]) -> list[tuple[slice, ...]]:
        return list(itertools.product(*map(_spans, shape, self._tile)))

    def _cut(self, batch: Batch) -> list[Batch]:
        # Images have channels last, and labels may have questions second.
        counts = {"images": 1} | (
            {"labels": batch["labels"].ndim - len(self._tile)} if "labels" in batch else {}
        )
        axes = {name: [slice(None)] * count for name, count in counts.items()}
        return [
            batch | {name: batch[name][*before, *window] for name, before in axes.items()}
            for window in self._windows(batch["images"].shape[1:-1])
        ]

    @property
    def passes(self) -> int:
        return len(self._windows(self._inputs.preprocessing.shape))


def _spans(size: int, tile: int) -> list[slice]:
    count = math.ceil((size - tile) / (tile * (1 - OVERLAP))) + 1
    return [slice(start, start + tile) for start in np.linspace(0, size - tile, count).round().astype(int)]
