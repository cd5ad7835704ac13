"""How much each group matters, pooled over validation batches and ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnpscale.data.batches import Batch
from pnpscale.decode.labels import Label
from pnpscale.model.architecture import Present
from pnpscale.model.operator import Operator
from pnpscale.model.units import GatedUnit, Probe
from pnpscale.objectives.objective import Network
from pnpscale.system import ranks

ACTIVE_ABOVE = 0.01  # of the layer's strongest gated output
IMPLIES_P_ABOVE = 1.2  # times its response to the background


@dataclass(frozen=True)
class Utilities:
    """One value per group of a layer. `semantic` and `gradient` have a mean magnitude of 1."""

    semantic: np.ndarray
    gradient: np.ndarray
    active: np.ndarray
    implies_p: np.ndarray
    importance: np.ndarray  # Fisher information of the gate, which is comparable between layers


def measure_utilities(
    model: Operator,
    batches: Iterable[Batch],
    lambda_bg: float,
    loss: Callable[[Network, Batch], Tensor],
) -> dict[str, Utilities]:
    """Of the layers that are not frozen. Cases without labels count as background."""
    sums: dict[str, Tensor] = {}
    gates: dict[str, Tensor] = {}
    anchor, architecture = torch.zeros((), device=model.device, requires_grad=True), model.architecture

    def add(name: str, present: Present, expanded: Tensor, hidden: Tensor, gradient: Tensor) -> None:
        labels = batch.get("labels", gradient.new_full(gradient.shape[:1], Label.NOT_P))
        if "labels" in batch and architecture.task.questions > 1:  # the foreground is that of any question
            labels = torch.where((labels == Label.P).any(1), Label.P, labels.amin(1))
        positions = hidden.numel() // hidden.shape[-1] // len(labels)
        shares = [
            architecture.task.coverage(architecture, labels == label, positions)
            * (1 if present is None else present[..., None])
            for label in (Label.P, Label.NOT_P)
        ]
        sums[name] += _sums(model.units[name], expanded, hidden, gates[name], gradient, *shares)

    def watch(name: str, expanded: Tensor, hidden: Tensor, present: Present) -> Tensor:
        if name not in gates:  # ZeRO-3 has a gate only while its layer runs
            gates[name] = model.units[name].gate.detach().clone()
            sums[name] = hidden.new_zeros(8, len(gates[name]), dtype=torch.float64)
        return _Watched.apply(partial(add, name, present), expanded.detach(), hidden, anchor)

    learning = [name for name in model.units if name not in model.architecture.frozen]
    with probed(model, {name: partial(watch, name) for name in learning}):
        for batch in batches:
            torch.autograd.grad(loss(model, batch), anchor, allow_unused=True)
    pooled = ranks.total(torch.cat(list(sums.values()), 1)).split([len(part.T) for part in sums.values()], 1)
    return {name: _utilities(part.numpy(), lambda_bg) for name, part in zip(sums, pooled, strict=True)}


class _Watched(torch.autograd.Function):
    """Shows a layer's features with their gradient as the backward pass reaches it, and then lets them go."""

    @staticmethod
    def forward(
        context: Any, show: Callable[..., None], expanded: Tensor, hidden: Tensor, _: Tensor
    ) -> Tensor:
        context.show = show
        context.save_for_backward(expanded, hidden)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor, None]:
        context.show(*context.saved_tensors, gradient)
        return None, None, gradient, None


@contextmanager
def silenced(model: Operator, groups: Mapping[str, list[int]]) -> Iterator[None]:
    """Run the model as if these groups had been pruned."""

    def silence(name: str, _: Tensor, hidden: Tensor, present: Present) -> Tensor:
        keep = hidden.new_tensor([group not in groups[name] for group in model.architecture.groups[name]])
        return hidden * keep.repeat_interleave(model.units[name].layer.group_size)

    with probed(model, {name: partial(silence, name) for name in groups}):
        yield


@contextmanager
def probed(model: Operator, probes: Mapping[str, Probe]) -> Iterator[None]:
    for name, probe in probes.items():
        model.units[name].probe = probe
    try:
        yield
    finally:
        for name in probes:
            model.units[name].probe = None


@torch.no_grad()
def _sums(
    unit: GatedUnit,
    expanded: Tensor,
    hidden: Tensor,
    gate: Tensor,
    gradient: Tensor,
    foreground: Tensor,
    background: Tensor,
) -> Tensor:
    """Eight rows of sums over the batch, with a column per group; `_utilities` names them."""
    shape = len(foreground), -1, unit.groups, unit.layer.group_size
    # Normalising each image would nearly equalise |A|, so a convolution is measured before that.
    activation = (expanded if unit.layer.kernel else hidden).float().reshape(shape)
    hidden, gradient = hidden.float().reshape(shape), gradient.float().reshape(shape)
    magnitude = activation.abs().mean(3)
    counted = foreground + background
    by_feature = (hidden * gradient).sum(1)
    gate_gradient = by_feature.sum(2)
    # The next normalisation undoes the gate of a group that carries everything, so its features count singly.
    lone = unit.groups == 1 and not unit.layer.residual
    rows = [
        (magnitude * foreground).sum(1),
        foreground.sum(1),
        (magnitude * background).sum(1),
        background.sum(1),
        (activation.square().mean(3) * counted).sum(1),
        (hidden.square().mean(3) * counted).sum(1) * gate.float().square(),
        gate_gradient.abs(),
        by_feature.square().sum(2) if lone else gate_gradient.square(),
    ]
    return torch.stack(torch.broadcast_tensors(*rows)).double().sum(1)


def _utilities(sums: np.ndarray, lambda_bg: float) -> Utilities:
    on_foreground, foreground, on_background, background, energy, gated_energy, gradient, fisher = sums
    rms = np.sqrt(_ratio(energy, foreground + background))
    on_foreground, on_background = _ratio(on_foreground, foreground), _ratio(on_background, background)
    active = gated_energy > ACTIVE_ABOVE**2 * gated_energy.max()
    semantic = _ratio(on_foreground - lambda_bg * on_background, rms) * active
    return Utilities(
        semantic=_ratio(semantic, np.abs(semantic).mean()),
        gradient=_ratio(gradient, gradient.mean()),
        active=active,
        implies_p=active & (background > 0) & (on_foreground > IMPLIES_P_ABOVE * on_background),
        importance=fisher,
    )


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.maximum(bottom, 1e-30)
