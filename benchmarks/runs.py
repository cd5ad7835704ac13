"""Training runs for benchmarks. A finished run is reused, and an interrupted one resumes."""

import contextlib
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

import pnpscale
from pnpscale.config.cli import parse
from pnpscale.config.pretrain import PretrainConfig
from pnpscale.config.train import TrainConfig
from pnpscale.run.job import Job, prepare
from pnpscale.system.cores import usable_cores

SEEDS = (0, 1, 2)
SETS = {  # the file, and the keys of `pack`
    "retinopathy": ("retinopathy_idrid", "positive=[2,3,4]"),
    "malignant": ("breast_ultrasound", "positive=malignant"),
    "brain_mri": ("brain_mri", "positive=[glioma_tumor,meningioma_tumor,pituitary_tumor]"),
    "pneumonia": ("pneumonia", "positive=PNEUMONIA"),
    "breast_ultrasound": ("breast_ultrasound", "task=segment"),
    "nuclei": ("nuclei", "task=segment"),
}
PLAIN = ("model.backbone=none", "folds=1")  # for benchmarks of the model that learns its own tokenizer
_LIFETIME = contextlib.ExitStack()  # of a process of SideBySide


def packed(sources: Path, out: Path, name: str, side: int | None = None) -> Path:
    file, *keys = SETS[name]
    folder = out / "data" / (f"{name}-{side}" if side else name)

    def pack() -> dict[str, Any]:
        began = time.monotonic()
        command("pack", f"source={sources / file}.zip", f"out={folder}", f"size={side or 'null'}", *keys)
        return {"seconds": time.monotonic() - began}

    saved(folder.with_suffix(".json"), pack)
    return folder


def command(name: str, *arguments: str) -> None:
    subprocess.run(
        [sys.executable, "-m", f"pnpscale.{name}", *arguments], check=True, stdout=subprocess.DEVNULL
    )


def saved(path: Path, measure: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


def watched(*arguments: str) -> dict[str, float]:
    """Of a Python program. Memory is the peak over all of its processes, with shared pages counted once."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            process.wait(0.25 * len(tree))
    if process.returncode:
        sys.exit(f"error: {' '.join(arguments)} failed.")
    return {"seconds": time.monotonic() - began, "GiB": peak / 2**30}


def peer(out: Path, *arguments: object) -> dict[str, Any]:
    """A run of `benchmarks.peers`."""

    def measure() -> dict[str, Any]:
        began, line = time.monotonic(), [sys.executable, "-m", "benchmarks.peers", *map(str, arguments)]
        return json.loads(subprocess.check_output(line)) | {"seconds": time.monotonic() - began}

    return saved(out / "peers" / ("-".join(Path(str(each)).name for each in arguments) + ".json"), measure)


def best_rate(out: Path, data: Path, rates: tuple[float, ...], seconds: int) -> float:
    """The U-Net's learning rate, from short runs that are judged on validation cases."""
    return max(rates, key=lambda rate: peer(out, "unet", data, 0, rate, seconds)["val"])


def whole_command(data: Path, folder: Path, *arguments: str) -> dict[str, Any]:
    """The summary of `train` as a user runs it, with the seconds from start to exit."""

    def measure() -> dict[str, Any]:
        began = time.monotonic()
        command("train", f"data.path={data}", f"run.dir={folder}", *arguments)
        return {"seconds": time.monotonic() - began} | json.loads((folder / "summary.json").read_text())

    return saved(folder / "benchmark.json", measure)


def table(*headings: str) -> None:
    gpu = subprocess.getoutput("nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null") or "no GPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "deepspeed"))
    cpu = subprocess.getoutput("lscpu 2>/dev/null | sed -n 's/^Model name: *//p'") or platform.machine()
    print(f"\n{usable_cores()} cores of {cpu}, {gpu}; pnpscale {pnpscale.__version__}, {versions}\n")
    row(*headings)
    row(*["---"] * len(headings))


def row(*cells: object) -> None:
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def job_for(*arguments: str, command: str = "train") -> Job:
    return prepare(
        parse(command, TrainConfig if command == "train" else PretrainConfig, arguments), time.time()
    )


class SideBySide(ProcessPoolExecutor):
    """The same training without Ray, a run per core."""

    def __init__(self) -> None:
        super().__init__(usable_cores(), multiprocessing.get_context("spawn"), _join_alone)

    def seeds(
        self, data: Path, folder: Path, *arguments: str, command: str = "train", plain: bool = True
    ) -> list[Future[dict[str, Any]]]:
        """The summary of each seed's run. In an argument, {seed} stands for it."""
        keys = (
            f"data.path={data}",
            f"run.dir={folder}-{{seed}}",
            "seed={seed}",
            "run.report=false",
            *(key for key in PLAIN if plain and (command == "train" or key != "folds=1")),
            *arguments,
        )
        return [
            self.submit(_train, command, *(key.replace("{seed}", str(seed)) for key in keys))
            for seed in SEEDS
        ]


def _keep_out_of_tables() -> None:
    """DeepSpeed logs to standard output."""
    os.dup2(2, 1)


def _join_alone() -> None:
    _keep_out_of_tables()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the process that fine-tunes
    import torch

    from pnpscale.engine.process import joined

    folder = _LIFETIME.enter_context(tempfile.TemporaryDirectory())
    gpu = 0 if torch.cuda.is_available() else None
    _LIFETIME.enter_context(joined(f"file://{folder}/rendezvous", 0, 1, 1, gpu))


def _train(command: str, *arguments: str) -> dict[str, Any]:
    from pnpscale.engine.loop import train

    job = job_for(*arguments, command=command)
    if not job.finished:
        train(job)
    return json.loads((job.folder / "summary.json").read_text())


def on_ranks(count: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call `function` on fresh single-threaded ranks. A lone rank takes the GPU, if there is one."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(count, context, _keep_out_of_tables) as pool,
    ):
        call = partial(_rank, f"file://{folder}/rendezvous", count, function, arguments)
        return list(pool.map(call, range(count)))


def _rank(
    rendezvous: str, count: int, function: Callable[..., Any], arguments: tuple[Any, ...], rank: int
) -> Any:
    import torch

    from pnpscale.engine.process import joined

    with joined(rendezvous, rank, count, 1, 0 if count == 1 and torch.cuda.is_available() else None):
        return function(*arguments)
