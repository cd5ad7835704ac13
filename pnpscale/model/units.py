"""The gated unit: expand, gate, contract. Features are always on the last axis."""

from collections.abc import Callable
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pnpscale.model.architecture import Layer, Present

# Sees a unit's features before normalisation and after activation, and returns the latter or a stand-in.
Probe = Callable[[Tensor, Tensor, Present], Tensor]
HIDDEN = -1e4  # a score that softmax makes 0. Infinity would give NaN for a case without any token.
SILU_MEAN = 0.21  # of a standard normal input


class GatedUnit(nn.Module):
    """An MLP applied to each position. Other units replace `expand` and `activate`."""

    # The axis of each tensor along which groups lie side by side. This is all that an edit needs to know.
    group_axes: ClassVar[dict[str, int]] = {"weight": 0, "bias": 0, "gate": 0, "output": 1}

    epsilon = 1e-5  # of the norm

    def __init__(self, layer: Layer, groups: int) -> None:
        super().__init__()
        self.layer, self.groups = layer, groups
        self.probe: Probe | None = None
        self.compiled = False
        hidden = groups * layer.group_size
        self.weight = nn.Parameter(torch.empty(self.weight_shape(hidden)))
        self.bias = nn.Parameter(torch.empty(hidden))
        self.gate = nn.Parameter(torch.empty(groups))
        self.output = nn.Parameter(torch.empty(layer.outputs, hidden))

    def weight_shape(self, hidden: int) -> tuple[int, ...]:
        return hidden, self.layer.inputs

    def expand(self, x: Tensor, present: Present) -> Tensor:
        return functional.linear(
            functional.layer_norm(x, x.shape[-1:], eps=self.epsilon), self.weight, self.bias
        )

    def activate(self, expanded: Tensor) -> Tensor:
        return functional.silu(expanded)

    def forward(self, x: Tensor, present: Present = None) -> Tensor:
        # Each shape is compiled anew: other passes than a step's are too short, and texts vary in length.
        in_step = self.compiled and torch.is_grad_enabled() and not self.probe and present is None
        return (_compiled() if in_step else GatedUnit.compute)(self, x, present)

    def compute(self, x: Tensor, present: Present) -> Tensor:
        expanded = self.expand(x, present)
        hidden = self.activate(expanded)
        if self.probe:
            hidden = self.probe(expanded, hidden, present)
        # Gating the features or the weights gives one result, so take whichever are fewer.
        if self.layer.positions > self.layer.outputs:
            contracted = functional.linear(hidden, self._gated(self.output))
        else:
            contracted = functional.linear(self._gated(hidden), self.output)
        return x + contracted if self.layer.residual else contracted

    def _gated(self, tensor: Tensor) -> Tensor:
        return (tensor.unflatten(-1, (self.groups, -1)) * self.gate[:, None]).flatten(-2)


@cache
def _compiled() -> Callable[[GatedUnit, Tensor, Present], Tensor]:
    """Units of one shape share their kernels, so an edit compiles only the units that it has changed."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    return torch.compile(GatedUnit.compute, dynamic=False)


class ConvolutionUnit(GatedUnit):
    group_axes: ClassVar[dict[str, int]] = GatedUnit.group_axes | {"scale": 0}

    def __init__(self, layer: Layer, groups: int) -> None:
        super().__init__(layer, groups)
        self.scale = nn.Parameter(torch.empty(groups * layer.group_size))

    def weight_shape(self, hidden: int) -> tuple[int, ...]:
        return hidden, *[self.layer.kernel] * self.layer.axes, self.layer.inputs

    def expand(self, x: Tensor, present: Present) -> Tensor:
        layer, convolution = self.layer, functional.conv2d if self.layer.axes == 2 else functional.conv3d
        return convolution(
            x.movedim(-1, 1), self.weight.movedim(-1, 1), None, layer.stride, layer.kernel // 2
        ).movedim(1, -1)

    def activate(self, expanded: Tensor) -> Tensor:
        # Within one group of one sample, so neither an edit nor the number of workers changes the result.
        normalised = (
            self._by_moments if torch.compiler.is_compiling() and self.compiled else self._by_kernel
        )(expanded)
        # Without a batch norm, Adam would turn the features' mean into a constant that drowns them.
        return functional.silu(normalised).sub_(SILU_MEAN).to(expanded.dtype)

    def _by_kernel(self, x: Tensor) -> Tensor:
        # In bf16, the CPU's kernel is five times slower on groups that do not fill its registers.
        dtype = torch.float32 if x.is_cpu and self.layer.group_size % 16 else x.dtype
        image, scale, bias = x.movedim(-1, 1).to(dtype), self.scale.to(dtype), self.bias.to(dtype)
        return functional.group_norm(image, self.groups, scale, bias).to(x.dtype).movedim(1, -1)

    def _by_moments(self, x: Tensor) -> Tensor:
        """The same, as sums that a compiler can take along the channels, which lie side by side."""
        x, groups, ones = x.float(), (len(x), self.groups, -1), [1] * self.layer.axes
        mean, square = (each.flatten(1, -2).mean(1).view(groups).mean(2, True) for each in (x, x * x))
        slope = ((square - mean * mean).clamp_min(0) + self.epsilon).rsqrt() * self.scale.view(groups[1:])
        offset = self.bias.view(groups[1:]) - mean * slope
        return x * slope.view(len(x), *ones, -1) + offset.view(len(x), *ones, -1)


class AttentionUnit(GatedUnit):
    """A group is a head. `weight` holds each head's query, key and value rows together."""

    fused = False

    def weight_shape(self, hidden: int) -> tuple[int, ...]:
        return 3 * hidden, self.layer.inputs

    def expand(self, x: Tensor, present: Present) -> Tensor:
        projected = functional.linear(functional.layer_norm(x, x.shape[-1:], eps=self.epsilon), self.weight)
        query, key, value = projected.unflatten(-1, (self.groups, 3, -1)).permute(3, 0, 2, 1, 4)
        query = query + self.bias.view(self.groups, 1, -1)
        mask = None if present is None else (~present)[:, None, None].to(x.dtype) * HIDDEN
        if x.is_cuda or (self.fused and x.dtype == torch.float32):
            mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        else:  # the fused CPU kernel has a slow backward pass in bf16, and FlopCounterMode does not count it
            scores = query @ key.mT * self.layer.group_size**-0.5
            mixed = (scores if mask is None else scores + mask).softmax(-1) @ value
        return mixed.transpose(1, 2).flatten(2)

    def activate(self, expanded: Tensor) -> Tensor:
        return expanded


def unit_type(layer: Layer) -> type[GatedUnit]:
    return AttentionUnit if layer.kind == "attention" else ConvolutionUnit if layer.kernel else GatedUnit
