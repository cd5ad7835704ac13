"""Whole tensors from the fragments that the ranks hold."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, distributed

from pnpscale import ranks
from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import parameter_shapes
from pnpscale.model.snapshot import roles

# A collective costs a millisecond however little it carries, so small tensors travel with their neighbours.
CONVOY_ELEMENTS = 2**17

Fragment = tuple[int, Tensor] | None  # where in the flattened tensor this rank's part starts, and the part


def assembled(
    architecture: Architecture, fragment: Callable[[str, str], Fragment]
) -> Callable[[str, str], Tensor]:
    """A snapshot's `read`. It holds one convoy per role at a time."""
    shapes = parameter_shapes(architecture)
    convoys: list[dict[str, int]] = [{}]
    for name, shape in shapes.items():
        if convoys[-1] and sum(convoys[-1].values()) + shape.numel() > CONVOY_ELEMENTS:
            convoys.append({})
        convoys[-1][name] = shape.numel()
    number_of = {name: number for number, convoy in enumerate(convoys) for name in convoy}

    @lru_cache(len(roles(architecture)))
    def fetch(number: int, role: str) -> dict[str, Tensor]:
        sizes = convoys[number]
        flat = torch.zeros(sum(sizes.values()), device=ranks.device())
        tensors = dict(zip(sizes, flat.split(list(sizes.values())), strict=True))
        for name, tensor in tensors.items():
            if own := fragment(name, role):
                start, values = own
                tensor[start : start + values.numel()] = values.detach().flatten()
        distributed.all_reduce(flat)
        return tensors

    return lambda name, role: fetch(number_of[name], role)[name].view(shapes[name])
