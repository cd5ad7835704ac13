"""A batch to fp32 logits and traits: by one pass of an operator, or in overlapping tiles."""

import itertools
import math

import numpy as np
import torch

from pnpscale.data.batches import Batch
from pnpscale.inputs.combined import Inputs
from pnpscale.model.architecture import Shape
from pnpscale.model.operator import Operator, Outputs

OVERLAP = 0.25


class Scorer:
    def __init__(self, model: Operator, inputs: Inputs) -> None:
        self.model, self._inputs = model, inputs

    def __call__(self, batch: Batch, with_traits: bool = True) -> Outputs:
        """`batch` has been scaled."""
        return Outputs(*(tensor.float() for tensor in self.model(self.pieces(batch)[0], with_traits)))

    def pieces(self, batch: Batch) -> list[Batch]:
        """What the operator itself is given."""
        return [
            self._inputs.normalised(self._inputs.encoded(part, at), self.model.dtype)
            for at, part in enumerate(self._cut(batch))
        ]

    def _cut(self, batch: Batch) -> list[Batch]:
        return [batch]

    @property
    def passes(self) -> int:
        return 1


class TiledScorer(Scorer):
    """For images that are larger than the `tile` that the model takes."""

    def __init__(self, model: Operator, inputs: Inputs, tile: Shape) -> None:
        super().__init__(model, inputs)
        self._tile, self._shape = tile, inputs.preprocessing.shape
        self._windows = list(itertools.product(*map(_spans, self._shape, tile)))

    def __call__(self, batch: Batch, with_traits: bool = True) -> Outputs:
        # A tile knows least at its edges, so it counts least there.
        ramps = (torch.arange(1.0, side + 1, device=self.model.device) for side in self._tile)
        weight = torch.stack(
            torch.meshgrid(*(ramp.minimum(ramp.flip(0)) for ramp in ramps), indexing="ij")
        ).prod(0)
        logits, weights, each = None, weight.new_zeros(self._shape), []
        for window, piece in zip(self._windows, self.pieces(batch), strict=True):
            own, *others = self.model(piece, with_traits)
            logits = weight.new_zeros(*own.shape[:2], *self._shape) if logits is None else logits
            logits[:, :, *window] += own * weight
            weights[window] += weight
            each.append(others)
        assert logits is not None
        features, traits, peaks = (torch.stack(kind).float() for kind in zip(*each, strict=True))
        return Outputs(logits / weights, features.mean(0), traits.mean(0), peaks.amax(0))

    def _cut(self, batch: Batch) -> list[Batch]:
        axes: dict[str, list[slice]] = {
            "images": [slice(None)],
            "labels": [],
        }  # that follow those of the image
        return [
            batch | {name: batch[name][..., *window, *after] for name, after in axes.items() if name in batch}
            for window in self._windows
        ]

    @property
    def passes(self) -> int:
        return len(self._windows)


def _spans(size: int, tile: int) -> list[slice]:
    count = math.ceil((size - tile) / (tile * (1 - OVERLAP))) + 1
    return [slice(start, start + tile) for start in np.linspace(0, size - tile, count).round().astype(int)]
