"""What the hardware does well, and how much it holds."""

import socket
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from pnpscale import ranks
from pnpscale.job import Job
from pnpscale.model.architecture import Architecture
from pnpscale.model.memory import GIB, memory_per_rank

USABLE = 0.85  # of the memory; the rest is for the runtime and for fragmentation
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    torch.backends.cudnn.allow_tf32 = False  # fp32 is to mean the same on a GPU as where the model is used
    if precision == "auto":
        precision = "bf16" if _has_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _has_bf16(device: torch.device) -> bool:
    """Whether it has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


def memory_check(job: Job, dtype: torch.dtype) -> Callable[[Architecture], bool]:
    """Whether a model fits on every rank. It goes by all memory, not the free, so that a resume agrees."""
    config = job.config
    limit = config.sen.max_memory * GIB if config.sen.max_memory else USABLE * min(ranks.gather(_memory()))
    layout = config.zero.stage, ranks.count(), job.views_at_once(ranks.count()), dtype.itemsize
    return lambda architecture: (
        sum(memory_per_rank(architecture, *layout, config.train.recompute).values()) <= limit
    )


def _memory() -> float:
    if ranks.device().type == "cuda":
        return torch.cuda.get_device_properties(ranks.device()).total_memory
    texts = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.exists()]
    machine = min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])
    return machine / ranks.gather(socket.gethostname()).count(socket.gethostname())
