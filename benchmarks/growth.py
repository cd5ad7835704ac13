"""Whether growth pays: one SEN run against fixed widths and random edits.

usage: python -m benchmarks.growth SOURCES OUT RUNS_AT_ONCE [key=value ...]

The keys go to every run. A fixed width is trained twice, each time with a fully decayed learning rate: for
SEN's steps, and for SEN's FLOPs.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.runs import SEEDS, SETS, job_for, packed, without_ray

WIDTHS = (1, 2, 4, 8)


def fixed(width: int) -> list[str]:
    return ["sen=fixed", f"sen.k_max={width}"]


def steps_for(flops: float, data: Path, arguments: list[str]) -> int:
    with TemporaryDirectory() as folder:
        job = job_for(f"data.path={data}", f"run.dir={folder}", *arguments)
    return round(flops / (job.batch_size * job.architecture.training_flops))


def compare(data: Path, out: Path, pool: ThreadPoolExecutor, common: list[str]) -> None:
    def start(arms: dict[str, list[str]]) -> dict[tuple[str, int], Any]:
        return {
            (arm, seed): pool.submit(
                without_ray, data, out / f"{arm}-{seed}", *common, *arms[arm], f"seed={seed}"
            )
            for arm, seed in product(arms, SEEDS)
        }

    runs = start({"sen": [], "random": ["sen.rule=random"]} | {f"k{k}-same-steps": fixed(k) for k in WIDTHS})
    flops = mean(runs["sen", seed].result()["train_flops"] for seed in SEEDS)
    runs |= start(
        {
            f"k{k}-same-flops": [*fixed(k), f"train.steps={steps_for(flops, data, common + fixed(k))}"]
            for k in WIDTHS
        }
    )
    for arm in dict.fromkeys(arm for arm, _ in runs):
        results = [runs[arm, seed].result() for seed in SEEDS]
        metric = "dice" if results[0]["task"] == "segment" else "auc"
        val, test = (mean(result[split][metric] for result in results) for split in ("val", "test"))
        cost = mean(result["train_flops"] for result in results)
        print(f"| {data.name} | {arm} | {val:.4f} | {test:.4f} | {cost / 1e12:.1f} |", flush=True)


def main(sources: str, out: str, at_once: str, *common: str) -> None:
    print("| Set | Arm | Validation | Test | Training TFLOP |\n" + "| --- " * 5 + "|")
    with ThreadPoolExecutor(int(at_once)) as pool:
        for name in SETS:
            compare(packed(Path(sources), Path(out), name), Path(out) / "growth" / name, pool, list(common))


if __name__ == "__main__":
    main(*sys.argv[1:])
