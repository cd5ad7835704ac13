"""Where a score comes from: how far it falls when a part of the case is taken away.

Gradients would be cheaper, but through a pretrained transformer they miss even a planted mark.
"""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.data.batches import Batch

Falls = Callable[[Iterator[Batch]], Tensor]  # from altered copies of one case, to copies × questions
FLAT = 2  # a window hides fully the half that lies nearest to its middle
NEARNESS = -4  # the power of their distance by which cells stand in for a hidden one


def evidence_map(falls: Falls, case: Batch, windows: int) -> Tensor:
    """Questions × the image's axes. So many windows lie along each axis, and overlap by half."""
    image = case["images"].movedim(-1, 1)
    shape = image.shape[2:]
    windows, mode = (windows, "bilinear") if len(shape) == 2 else (min(windows, 4), "trilinear")
    grid = [windows + 1] * len(shape)  # a window covers two cells along each axis
    means = functional.interpolate(image, grid, mode="area").flatten(2)
    places = torch.cartesian_prod(*(torch.arange(side * 1.0, device=image.device) for side in grid))
    nearness = torch.cdist(places, places).clamp_min(0.1) ** NEARNESS
    # Its edges are soft, since a sharp one would be evidence itself.
    middles = [(torch.arange(side, device=image.device) + 0.5) / side * (windows + 1) - 1 for side in shape]
    profiles = [
        [(FLAT * (1 - (own.clamp(0, windows - 1) - at).abs())).clamp(0, 1) for at in range(windows)]
        for own in middles
    ]

    def hidden(along: tuple[Tensor, ...]) -> Batch:
        share = torch.stack(torch.meshgrid(*along, indexing="ij")).prod(0)
        # It is filled from around it, since a blur of its own pixels would keep a large mark.
        weights = nearness * (functional.interpolate(share[None, None], grid, mode="area").flatten() < 0.3)
        filled = (means @ (weights.T / weights.sum(1))).unflatten(2, grid)
        return case | {
            "images": image.lerp(functional.interpolate(filled, shape, mode=mode), share).movedim(1, -1)
        }

    each = falls(map(hidden, itertools.product(*profiles))).T.unflatten(1, [windows] * len(shape))
    pool = functional.avg_pool2d if len(shape) == 2 else functional.avg_pool3d
    cells = pool(each[None], 2, 1, 1, count_include_pad=False)  # the mean of the windows that cover each
    return functional.interpolate(cells, shape, mode=mode)[0]


def falls_of(logits: Callable[[Batch], Tensor], case: Batch, at_once: int) -> Falls:
    """`case` is a batch of one."""

    def falls(copies: Iterator[Batch]) -> Tensor:
        batches = itertools.batched(itertools.chain([case], copies), at_once)
        each = torch.cat(
            [logits({name: torch.cat([copy[name] for copy in own]) for name in case}) for own in batches]
        )
        return each[0] - each[1:]

    return falls
