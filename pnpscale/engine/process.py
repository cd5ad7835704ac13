"""Make this process a rank. Ray workers, tests and benchmarks all start here."""

import contextlib
import ctypes
import os
import platform
import warnings
from collections.abc import Iterator

import torch
from torch import distributed

from pnpscale.system.errors import NotConnected


@contextlib.contextmanager
def joined(rendezvous: str, rank: int, ranks: int, threads: int, gpu: int | None) -> Iterator[None]:
    """Import DeepSpeed only inside this, since it reads the environment as it is imported."""
    # DeepSpeed takes LOCAL_RANK as the number of the GPU.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(rank if gpu is None else gpu))
    os.environ["DS_ACCELERATOR"] = "cpu" if gpu is None else "cuda"
    # Nothing is compiled on a CPU, and DeepSpeed's decorators would take a second to import the compiler.
    if gpu is None:
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # At stage 3 DeepSpeed sets this one off hundreds of times a step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    torch.set_num_threads(threads)
    reuse_freed_memory()
    backend = "gloo" if gpu is None else "nccl"
    try:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        distributed.init_process_group(backend, rendezvous, rank=rank, world_size=ranks)
        # NCCL connects only now.
        distributed.all_reduce(torch.zeros(1, device="cpu" if gpu is None else "cuda"))
    except (RuntimeError, ValueError) as error:
        advice = "" if gpu is None else "\nWith NCCL_DEBUG=INFO set, train.log tells more."
        raise NotConnected(f"The workers could not connect through {backend}: {error}{advice}") from None
    yield
    # Not after an error: the other ranks would fail too, and their errors would hide the real one.
    distributed.barrier()
    distributed.destroy_process_group()


def reuse_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, and the next step pays to fault them in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(top_pad, 2**26)  # or the reading threads' heaps go back as soon as they are empty
        for size in (2**25, 2**27):  # older releases refuse the larger
            mallopt(mmap_threshold, size)
