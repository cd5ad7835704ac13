"""Samples per second and seconds to the first step, beside the usual recipe and a bare loop. All use AdamW.

usage: tests/isolated python -m benchmarks.throughput SOURCES OUT [SIDE ...]

This is for CPUs; see benchmarks.gpu for a card.
Ray's torch backend, which the recipe uses, listens on all interfaces; hence tests/isolated.
"""

import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.runs import PLAIN, job_for, on_ranks, packed, row, saved, table, whole_command
from benchmarks.usual_loader import write_shard
from pnpscale.cluster.local import private_environment
from pnpscale.decode.files import list_images
from pnpscale.engine.feed import batches
from pnpscale.engine.process import reuse_freed_memory
from pnpscale.engine.trainer import Trainer
from pnpscale.model.operator import Operator, initial_value
from pnpscale.objectives.supervised import Supervised, entropies
from pnpscale.run.job import Job
from pnpscale.system.cores import usable_cores
from pnpscale.system.devices import choose_dtype

GPU, WARM_UP = torch.cuda.is_available(), 3
DTYPE = choose_dtype("auto", torch.device("cuda" if GPU else "cpu"))


def per_second(action: Callable[[], object], times: int = 1) -> float:
    wait = torch.cuda.synchronize if GPU else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(times):
        action()
    wait()
    return times / (time.perf_counter() - began)


def ours(job: Job) -> float:

    torch.set_num_threads(max(usable_cores() // job.config.workers, 1))
    run = Trainer(job)
    run.take_steps(WARM_UP)
    return (job.steps - WARM_UP) * job.batch_size * per_second(lambda: run.take_steps(job.steps))


def bare(job: Job) -> float:
    """One process with all cores, on a batch that is already on the device."""
    torch.set_num_threads(usable_cores())
    reuse_freed_memory()
    model = Operator(job.architecture)
    model.load_state_dict({name: initial_value(name, each.shape) for name, each in model.named_parameters()})
    batch = next(batches(job, job.reader("train"), range(1), DTYPE))
    adam = torch.optim.AdamW(model.to(batch["images"]).parameters(), 1e-4, fused=True)

    def step() -> None:
        (Supervised(entropies).loss(model, batch) / job.batch_size).backward()
        adam.step()
        adam.zero_grad()

    per_second(step, WARM_UP)
    return job.batch_size * per_second(step, job.steps - WARM_UP)


def recipe_run(job: Job, shard: Path, loaders: int, out: Path) -> dict[str, Any]:
    """What `usual_recipe.work` takes."""
    workers = job.config.workers
    run = {"architecture": dataclasses.asdict(job.architecture), "shard": str(shard), "out": str(out)}
    run["warm_up"] = WARM_UP
    run |= {"gpu": GPU, "bf16": torch.bfloat16 == DTYPE, "threads": max(usable_cores() // workers, 1)}
    return run | {"steps": job.steps, "batch_size": job.batch_size, "workers": workers, "loaders": loaders}


def recipe_rate(job: Job, times: list[float]) -> float:
    return (job.steps - WARM_UP) * job.batch_size / (times[-1] - times[WARM_UP - 1])


def recipe(job: Job, shard: Path, loaders: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        run = recipe_run(job, shard, loaders, out := Path(scratch) / "times.json")
        began, settings = time.time(), os.environ | private_environment(Path(scratch))
        command = [sys.executable, "-c", "from benchmarks.usual_recipe import main; main()", json.dumps(run)]
        if (ended := subprocess.run(command, env=settings, capture_output=True, check=False)).returncode:
            sys.exit(ended.stderr.decode())
        times = json.loads(out.read_text())
    rate = recipe_rate(job, times)
    return {"rate": rate, "startup": times[0] - began - job.batch_size / rate}


def compare(data: Path, shard: Path, folder: Path, workers: int, steps: int) -> dict[str, float]:
    keys = "sen=fixed", "sen.k_max=2", f"workers={workers}", "run.report=false", "run.checkpoint_seconds=1e9"
    run = f"data.path={data}", f"train.steps={steps}", *keys
    job, with_muon = (
        job_for(*PLAIN, *run, f"run.dir={folder}/{name}", f"train.optimizer={name}")
        for name in ("adamw", "muon")
    )
    # The recipe gets the better of decoding in its workers and in processes of their own.
    peers = [recipe(job, shard, loaders) for loaders in (0, min(usable_cores() // workers, 12))]
    return {
        "ours": min(on_ranks(workers, ours, job)),
        "with Muon": min(on_ranks(workers, ours, with_muon)),
        "recipe": max(peer["rate"] for peer in peers),
        "bare": on_ranks(1, bare, job)[0],
        "our startup": whole_command(data, folder / "start", "train.steps=1", *keys)["startup_seconds"],
        "recipe's startup": min(peer["startup"] for peer in peers),
    }


def main(sources: Path, out: Path, sides: list[int]) -> None:
    speeds = "Samples/s", "Recipe", "Ratio", "Bare", "Share", "With Muon"
    table("Side", "Workers", *speeds, "First step, s", "Recipe's")
    for side, workers in itertools.product(sides, (1, 2)):
        data, folder = packed(sources, out, "pneumonia", side), out / f"throughput/{side}-{workers}"
        if not (shard := out / f"data/pneumonia-{side}.tar").exists():
            write_shard(shard, (file.read() for file in list_images(f"{sources}/pneumonia.zip")), side, "L")
        steps = WARM_UP + max(800_000 // side**2, 20)
        cell = saved(folder / "cell.json", compare, data, shard, folder, workers, steps)
        rates = (each for peer in ("recipe", "bare") for each in (cell[peer], cell["ours"] / cell[peer]))
        others = (cell[name] for name in ("with Muon", "our startup", "recipe's startup"))
        row(side, workers, cell["ours"], *rates, *others)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), list(map(int, sys.argv[3:])) or [64, 224])
