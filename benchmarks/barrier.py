"""Time and peak memory of a barrier that grows and prunes, on two CPU ranks. Linux only.

usage: python -m benchmarks.barrier
"""

import gc
import re
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.runs import PLAIN, job_for, on_ranks
from pnpscale.engine.trainer import Trainer
from pnpscale.run.job import Job

# Model settings, and how many barriers to take the median of.
SIZES = [
    (["model.token_width=200", "sen.k_max=4"], 5),
    (["model.token_width=1024", "model.depth=10", "sen.k_max=8"], 1),
]


def peak_memory() -> float:
    """The peak since the last call, in GiB."""
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def measure(job: Job, repeats: int) -> tuple[int, float, float, float]:
    from pnpscale.sen.edits import Edit

    gc.freeze()  # as `train` does
    run, samples = Trainer(job), []
    for repeat in range(repeats):
        peak_memory()
        run.take_steps(run.engine.step + 2)
        training, began = peak_memory(), time.monotonic()
        oldest = run.engine.architecture.groups["projection"][:1]
        run.barrier(
            [
                Edit("gmlp0", "grow", [100 + repeat], ""),
                Edit("projection", "grow", [100 + repeat], ""),
                Edit("projection", "prune", oldest, ""),
            ]
        )
        run.saver.wait()  # training would go on meanwhile, but the write counts here
        samples.append((time.monotonic() - began, training, peak_memory()))
    return job.architecture.parameters, *map(statistics.median, zip(*samples, strict=True))


def main() -> None:
    print("| Parameters | Stage | Seconds | Training GiB | Barrier GiB | Ratio |\n" + "| --- " * 6 + "|")
    for settings, repeats in SIZES:
        for stage in (1, 2, 3):
            with tempfile.TemporaryDirectory() as folder:
                arguments = [
                    *settings,
                    "sen=fixed",
                    "train.batch_size=4",
                    f"zero.stage={stage}",
                    f"run.dir={folder}",
                ]
                job = job_for(*PLAIN, *arguments)
                size, seconds, training, barrier = map(
                    max, zip(*on_ranks(2, measure, job, repeats), strict=True)
                )
            memory = f"{training:.2f} | {barrier:.2f} | {barrier / training:.2f}"
            print(f"| {size / 1e6:.1f}M | {stage} | {seconds:.2f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
