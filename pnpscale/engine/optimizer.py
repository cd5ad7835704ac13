"""Muon for the gated layers' matrices and AdamW for the rest, on one rank's flat share of the weights.

Both go by the same two moments, so a snapshot is the same under either.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn

from pnpscale import ranks
from pnpscale.engine.assembly import Fragment, assembled
from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import parameter_shapes

# Adam's step count is shared with new groups; at β2 = 0.999 their first updates would be 6× too large.
BETAS = (0.9, 0.95)
MAX_NORM = 1.0  # of the gradient
MUON_SIZE = 0.2  # the root mean square of a step at a learning rate of 1, which is about AdamW's
# Each round takes a singular value s to a·s + b·s³ + c·s⁵. The coefficients are from Jordan et al., 2024.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 3


class ShardOptimizer(torch.optim.AdamW):
    """DeepSpeed replaces `parameters` by one flat fp32 tensor per rank."""

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float) -> None:
        super().__init__(parameters, betas=BETAS, weight_decay=weight_decay, fused=True)
        self._shapes: dict[str, torch.Size] = {}
        self._places: dict[str, tuple[int, slice]] = {}  # a part's start in its matrix, and place in the flat
        self._split: dict[str, torch.Size] = {}  # the matrices that no rank has whole

    def use_muon(self, flat: Tensor, shapes: Mapping[str, torch.Size], own: Mapping[str, Fragment]) -> None:
        """`own` are this rank's parts of those matrices, as views of `flat`."""
        for name, fragment in own.items():
            if fragment:
                first = int(fragment[1].storage_offset() - flat.storage_offset())
                self._places[name] = fragment[0], slice(first, first + fragment[1].numel())
        whole = {name for name, part in own.items() if part and part[1].numel() == shapes[name].numel()}
        whole = whole.union(*ranks.gather(whole))
        self._shapes = dict(shapes)
        self._split = {name: shape for name, shape in shapes.items() if name not in whole}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        (flat,) = group["params"]
        _clip(flat.grad)
        moved = self._by_muon(flat, group["lr"], group["weight_decay"]) if self._shapes else []
        super().step()
        for place, values in moved:
            flat[place] = values

    def _by_muon(self, flat: Any, rate: float, decay: float) -> list[tuple[slice, Tensor]]:
        """The matrices' next values."""
        ahead = flat.grad.lerp(self.state[flat]["exp_avg"], BETAS[0] ** 2)  # Nesterov's momentum
        parts = {name: (start, ahead[place]) for name, (start, place) in self._places.items()}
        read, moved = assembled(self._split, lambda name, _: parts.get(name)), []
        for name, shape in self._shapes.items():
            gathered = read(name, "") if name in self._split else None  # all ranks take part
            if name in parts:
                (start, part), place = parts[name], self._places[name][1]
                matrix = (part if gathered is None else gathered).view(shape[0], -1)
                step = orthogonalised(matrix).flatten()[start : start + len(part)]
                size = MUON_SIZE * max(matrix.shape) ** 0.5
                moved.append((place, (flat[place] * (1 - rate * decay)).sub_(step, alpha=rate * size)))
        return moved


def muon_matrices(architecture: Architecture) -> dict[str, torch.Size]:
    """Not a head's, whose gradients have too few directions."""
    hidden = {name for name, layer in architecture.layers.items() if layer.kind != "head"}
    return {
        name: shape
        for name, shape in parameter_shapes(architecture).items()
        if len(shape) > 1 and name.partition(".")[0] in hidden.difference(architecture.frozen)
    }


def orthogonalised(matrix: Tensor) -> Tensor:
    """With its larger singular values brought near 1. torch's Muon needs whole weights, and bf16."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    (a, b, c), x = QUINTIC, matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _clip(gradient: Tensor) -> None:
    """A gradient that is not finite becomes 0. DeepSpeed's own checks would wait for the GPU in each step."""
    square = gradient.dot(gradient)
    if ranks.count() > 1:
        distributed.all_reduce(square)
    gradient.mul_((MAX_NORM / (square.sqrt() + 1e-6)).clamp_max(1)).nan_to_num_(0, 0, 0)
