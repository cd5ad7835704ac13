"""What the ranks do together. Every rank must make the same calls in the same order."""

from typing import Any

import torch
from torch import Tensor, distributed


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    """A process outside any group is one rank of its own."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def device() -> torch.device:
    on_gpu = distributed.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def total(tensor: Tensor) -> Tensor:
    if count() == 1:
        return tensor.cpu()
    summed = tensor.to(device(), copy=True)
    distributed.all_reduce(summed)
    return summed.cpu()


def gather[Value](value: Value) -> list[Value]:
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value)
    return values


def require_agreement(value: object, what: str) -> None:
    values = gather(value)
    if any(other != values[0] for other in values):
        raise RuntimeError(f"The ranks disagree on {what}: {values}")
