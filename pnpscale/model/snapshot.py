"""A model with its optimizer state, as a lazy mapping that no process needs to hold whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import initial_value, parameter_shapes

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Snapshot:
    architecture: Architecture
    step: int  # steps taken: the data cursor, and Adam's count
    # (parameter name, role) to a whole fp32 tensor. It may be a collective, so all ranks read in one order.
    read: Callable[[str, str], Tensor]


def roles(architecture: Architecture) -> tuple[str, ...]:
    """What a snapshot holds for each parameter."""
    return ("value", *MOMENTS, "teacher") if architecture.task.has_teacher else ("value", *MOMENTS)


def first_snapshot(
    architecture: Architecture, seed: int, bias: float = 0.0, given: Mapping[str, Tensor] | None = None
) -> Snapshot:
    """Weights that are not `given` start at random. A teacher starts as its student."""
    shapes = parameter_shapes(architecture)

    def read(name: str, role: str) -> Tensor:
        if role in MOMENTS:
            return torch.zeros(shapes[name])
        if given and name in given:
            return given[name]
        return (
            torch.full(shapes[name], float(bias))
            if name == "bias"
            else initial_value(name, shapes[name], seed)
        )

    return Snapshot(architecture, 0, read)
