"""Muon for the gated layers' matrices and AdamW for the rest, on one rank's flat share of the weights.

Both go by the same two moments, so a snapshot is the same under either.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim.adamw import adamw

from pnpscale.engine.assembly import Fragment, assembled
from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import parameter_shapes
from pnpscale.model.snapshot import MOMENTS
from pnpscale.system import ranks

# Adam's step count is shared with new groups; at β2 = 0.999 their first updates would be 6× too large.
ADAMW: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.95,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}
MAX_NORM = 1.0  # of the gradient
MUON_SIZE = 0.2  # the root mean square of a step at a learning rate of 1, which is about AdamW's
# Each round takes a singular value s to a·s + b·s³ + c·s⁵. The coefficients are from Jordan et al., 2024.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 3


class ShardOptimizer(torch.optim.Optimizer):
    """DeepSpeed replaces `parameters` by one flat fp32 tensor per rank."""

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self.norm = torch.zeros(())  # of the latest gradient, before it was clipped
        self._dtype = dtype  # of Muon's matrix products
        self._places: dict[str, tuple[int, slice]] = {}  # a part's start in its matrix, and place in the flat
        self._split: dict[str, torch.Size] = {}  # the matrices that no rank has whole
        self._alike: dict[tuple[int, int], list[str]] = {}  # those that this rank has whole, by shape

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's own, like its AdamW class, takes over a second to import the compiler."""
        self.param_groups.append(self.defaults | param_group)

    def use_muon(self, flat: Tensor, shapes: Mapping[str, torch.Size], own: Mapping[str, Fragment]) -> None:
        """`own` are this rank's parts of those matrices, as views of `flat`."""
        for name, fragment in own.items():
            if fragment:
                first = int(fragment[1].storage_offset() - flat.storage_offset())
                self._places[name] = fragment[0], slice(first, first + fragment[1].numel())
        whole = {name for name, part in own.items() if part and part[1].numel() == shapes[name].numel()}
        for name in sorted(whole):
            self._alike.setdefault((shapes[name][0], shapes[name][1:].numel()), []).append(name)
        whole = whole.union(*ranks.gather(whole))
        self._split = {name: shape for name, shape in shapes.items() if name not in whole}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        (flat,), rate, decay = group["params"], group["lr"], group["weight_decay"]
        self.norm = _clip(flat.grad)
        moved = self._by_muon(flat, rate, decay) if self._alike or self._split else []
        mean, square, count = (self.state[flat][name] for name in (*MOMENTS, "step"))
        adamw([flat], [flat.grad], [mean], [square], [], [count], **ADAMW, lr=rate, weight_decay=decay)
        for place, values in moved:
            flat[place] = values

    def _by_muon(self, flat: Any, rate: float, decay: float) -> list[tuple[slice, Tensor]]:
        """The matrices' next values."""
        ahead = flat.grad.lerp(self.state[flat]["exp_avg"], ADAMW["beta1"] ** 2).to(self._dtype)  # Nesterov's
        parts = {name: (start, ahead[place]) for name, (start, place) in self._places.items()}
        moved = []
        for names, matrices in self._batches(parts):
            size = MUON_SIZE * max(matrices.shape[1:]) ** 0.5
            for name, step in zip(names, orthogonalised(matrices).flatten(1), strict=True):
                start, place = self._places[name]
                own = step[start : start + place.stop - place.start]
                moved.append((place, (flat[place] * (1 - rate * decay)).sub_(own, alpha=rate * size)))
        return moved

    def _batches(self, parts: Mapping[str, tuple[int, Tensor]]) -> Iterator[tuple[list[str], Tensor]]:
        """The whole matrices of which this rank has a part, stacked by shape."""
        read = assembled(self._split, lambda name, _: parts.get(name), self._dtype)
        gathered = ((name, read(name, "")) for name in self._split)  # all ranks take part
        shared: Iterable[tuple[str, Tensor]] = (each for each in gathered if each[0] in parts)
        if len(self._split) < ranks.count():  # few enough to hold, so that no rank waits while another works
            shared = list(shared)
        for name, matrix in shared:
            yield [name], matrix.view(1, len(matrix), -1)
        for shape, names in self._alike.items():
            yield names, torch.stack([parts[name][1] for name in names]).view(-1, *shape)


def muon_matrices(architecture: Architecture) -> dict[str, torch.Size]:
    """Not a head's, whose gradients have too few directions."""
    hidden = {name for name, layer in architecture.layers.items() if layer.kind != "head"}
    return {
        name: shape
        for name, shape in parameter_shapes(architecture).items()
        if len(shape) > 1 and name.partition(".")[0] in hidden.difference(architecture.frozen)
    }


def orthogonalised(matrices: Tensor) -> Tensor:
    """With their larger singular values brought near 1. torch's Muon needs whole weights."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    (a, b, c), x = QUINTIC, matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(ROUNDS):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _clip(gradient: Tensor) -> Tensor:
    """Returns its norm. One that is not finite becomes 0: DeepSpeed's checks would wait for the GPU."""
    square = gradient.dot(gradient)
    if ranks.count() > 1:
        distributed.all_reduce(square)
    gradient.mul_((MAX_NORM / (square.sqrt() + 1e-6)).clamp_max(1)).nan_to_num_(0, 0, 0)
    return square.sqrt()
