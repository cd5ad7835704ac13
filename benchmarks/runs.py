"""Training runs for benchmarks. A finished run is reused, and an interrupted one resumes."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pnpscale.config.cli import parse
from pnpscale.config.train import TrainConfig
from pnpscale.job import Job, prepare

SEEDS = (0, 1, 2)
SETS = {
    "pneumonia": ["positive=PNEUMONIA", "size=64"],
    "breast_ultrasound": ["task=segment", "size=96"],
    "nuclei": ["task=segment", "size=96"],
}
_HYDRA = threading.Lock()  # it composes through global state


def packed(sources: Path, out: Path, name: str) -> Path:
    folder = out / "data" / name
    if not (folder / "dataset.json").exists():
        command("pack", f"source={sources / name}.zip", f"out={folder}", *SETS[name])
    return folder


def command(name: str, *arguments: str) -> None:
    subprocess.run(
        [sys.executable, "-m", f"pnpscale.{name}", *arguments], check=True, stdout=subprocess.DEVNULL
    )


def saved(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def whole_command(data: Path, folder: Path, *arguments: str) -> dict[str, Any]:
    """The summary of `train` as a user runs it, with the seconds from start to exit."""

    def measure() -> dict[str, Any]:
        began = time.monotonic()
        command("train", f"data.path={data}", f"run.dir={folder}", *arguments)
        return {"seconds": time.monotonic() - began} | json.loads((folder / "summary.json").read_text())

    return saved(folder / "benchmark.json", measure)


def job_for(*arguments: str) -> Job:
    with _HYDRA:
        return prepare(parse("train", TrainConfig, arguments), time.time())


def without_ray(data: Path, folder: Path, *arguments: str) -> dict[str, Any]:
    """The same training in one process with one thread, so that many runs can go side by side."""
    job = job_for(f"data.path={data}", f"run.dir={folder}", *arguments)
    if not job.finished:
        on_ranks(1, _train, job)
    return json.loads((folder / "summary.json").read_text())


def on_ranks(count: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call `function` on fresh single-threaded ranks. A lone rank takes the GPU, if there is one."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(count) as pool:
        calls = [(f"file://{folder}/rendezvous", rank, count, function, arguments) for rank in range(count)]
        return pool.starmap(_rank, calls, chunksize=1)


def _rank(
    rendezvous: str, rank: int, count: int, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    import torch

    from pnpscale.engine.process import joined

    with joined(rendezvous, rank, count, 1, 0 if count == 1 and torch.cuda.is_available() else None):
        return function(*arguments)


def _train(job: Job) -> None:
    from pnpscale.engine.loop import train

    train(job)
