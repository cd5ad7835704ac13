"""What the hardware does well, and how much it holds."""

import os
import shutil
import socket
import sysconfig
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from pnpscale.model.architecture import Architecture
from pnpscale.model.memory import GIB
from pnpscale.run.job import Job
from pnpscale.system import ranks
from pnpscale.system.devices import CPU, gpu_memory

USABLE = 0.85  # of the memory; the rest is for the runtime and for fragmentation
REPAYS_COMPILING = 3e16  # FLOPs of a run per GPU, which take an H100 five minutes without it
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def compiles(job: Job) -> bool:
    """Not at stage 3, where weights change their shape within a step."""
    if ranks.device().type != "cuda" or job.config.zero.stage == 3:
        return False
    if job.config.train.compile is not None:
        return job.config.train.compile
    long = job.steps * job.step_flops(job.architecture) / ranks.count() > REPAYS_COMPILING
    # Triton builds its launchers with these.
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    return long and has_compiler and Path(sysconfig.get_path("include"), "Python.h").exists()


def memory_check(job: Job, dtype: torch.dtype) -> Callable[[Architecture], bool]:
    """Whether a model fits on every rank. It goes by all memory, not the free, so that a resume agrees."""
    config = job.config
    limit = config.sen.max_memory * GIB if config.sen.max_memory else USABLE * min(ranks.gather(_memory()))
    return lambda model: sum(job.memory(model, ranks.count(), dtype.itemsize).values()) <= limit


def _memory() -> float:
    if ranks.device() != CPU:
        return gpu_memory(ranks.device())
    texts = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.exists()]
    machine = min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])
    return machine / ranks.gather(socket.gethostname()).count(socket.gethostname())
