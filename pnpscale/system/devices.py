"""What differs between a GPU and the CPU."""

import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnpscale.system.errors import UserError

CPU = torch.device("cpu")
BATCHES_READY = 2


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu or cuda."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    elif name == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda was asked for, but there is no GPU. Set device=cpu.")
    return torch.device(name)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if _has_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _has_bf16(device: torch.device) -> bool:
    """Whether it has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


def gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def staged(arrays: dict[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """As tensors that can be sent to the device without waiting for it."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device == CPU:
        return tensors
    with torch.cuda.device(device):  # or a new thread would make a context on the first GPU
        return {name: tensor.pin_memory() for name, tensor in tensors.items()}


def sent(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}


def prefetched(batches: Iterator[dict[str, np.ndarray]], device: torch.device) -> Iterator[dict[str, Tensor]]:
    """The batches on the device. A thread of its own makes and stages them ahead of their use."""

    def following() -> dict[str, Tensor]:
        return staged(next(batches, {}), device)

    thread = ThreadPoolExecutor(1, "prefetch")
    try:
        ready = deque(thread.submit(following) for _ in range(BATCHES_READY))
        while batch := ready.popleft().result():
            ready.append(thread.submit(following))
            yield sent(batch, device)
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """The band was certified on scores in full fp32, whatever rounding the caller has allowed."""
    backends: Any = torch.backends
    kernels = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    with contextlib.ExitStack() as stack:
        for each in kernels:
            stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "ieee"
        for kind in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield
