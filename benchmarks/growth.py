"""Whether growth pays: one SEN run against fixed widths and random edits.

usage: python -m benchmarks.growth SOURCES OUT SIDE LENGTH

SIDE is the images' size in pixels, and LENGTH multiplies STEPS. A fixed width is trained
twice, each time with a fully decayed learning rate: for SEN's steps, and for SEN's FLOPs.
"""

import sys
from concurrent.futures import Future
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.runs import PLAIN, SEEDS, SideBySide, job_for, packed
from pnpscale.run.job import Job

WIDTHS, ADAMW = (1, 2, 4, 8), ("train.optimizer=adamw", "train.learning_rate=0.003")
STEPS = {"breast_ultrasound": 558, "nuclei": 518, "pneumonia": 808}  # about half of a default run with AdamW

Runs = dict[str, list[Future[dict[str, Any]]]]


def fixed(width: int) -> list[str]:
    return ["sen=fixed", f"sen.k_max={width}"]


def trial_job(data: Path, *arguments: str) -> Job:
    with TemporaryDirectory() as folder:
        return job_for(*PLAIN, f"data.path={data}", f"run.dir={folder}", *arguments)


def same_steps() -> dict[str, list[str]]:
    return {"sen": []} | {f"k{width}-same-steps": fixed(width) for width in WIDTHS}


def others(data: Path, flops: float) -> dict[str, list[str]]:
    arms = {"random": ["sen.rule=random"]}
    for width in WIDTHS:
        job = trial_job(data, *fixed(width))
        steps = round(flops / (job.batch_size * job.architecture.training_flops))
        arms[f"k{width}-same-flops"] = [*fixed(width), f"train.steps={steps}"]
    return arms


def show(name: str, runs: Runs) -> None:
    for arm, futures in runs.items():
        results = [future.result() for future in futures]
        metric = "dice" if results[0]["task"] == "segment" else "auc"
        val, test = ([result[split][metric] for result in results] for split in ("val", "test"))
        cost = mean(result["train_flops"] for result in results) / 1e12
        quality = f"{mean(val):.3f} | {mean(test):.3f} ± {stdev(test) / len(test) ** 0.5:.3f}"
        print(f"| {name} | {arm} | {quality} | {cost:.2f} |", flush=True)


def main(sources: Path, out: Path, side: int, length: float) -> None:
    sets = {name: packed(sources, out, name, side) for name in STEPS}
    with SideBySide() as pool:

        def start(name: str, arms: dict[str, list[str]]) -> Runs:
            data = sets[name]
            folder, steps = out / "growth" / data.name, f"train.steps={round(length * STEPS[name])}"
            return {arm: pool.seeds(data, folder / arm, steps, *ADAMW, *arms[arm]) for arm in arms}

        runs = {name: start(name, same_steps()) for name in sets}
        for name, data in sets.items():
            flops = sum(run.result()["train_flops"] for run in runs[name]["sen"]) / len(SEEDS)
            runs[name] |= start(name, others(data, flops))
        print("| Set | Arm | Validation | Test ± standard error | Training TFLOP |\n" + "| --- " * 5 + "|")
        for name in sets:
            show(name, runs[name])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
