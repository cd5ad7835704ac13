"""Whether SEN pays at a FLOP budget, beside controls that get the same budget and care.

usage: python -m benchmarks.pruning SOURCES OUT [encoder] [scratch]

`encoder` cuts DINOv2 at about 98 px. `scratch` prunes a model of width 4 to the FLOPs of width 1, at 96 px.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.runs import PLAIN, SETS, SideBySide, job_for, packed, row, table
from pnpscale.data.dataset import Dataset

MOST_CASES = 1000  # to train on, in `encoder`
CUTS = {
    "Whole": ["sen.keep=1"],
    "SEN, 40%": ["sen.keep=0.4"],
    **{
        ranking: ["sen.keep=0.4", f"sen.ranking={ranking}"]
        for ranking in ("random", "cost", "depth", "uniform")
    },
    "SEN, 25%": ["sen.keep=0.25"],
}
QUICK = (
    "model.tokens=49",
    "model.regions=3",
    "augment.views=1",
    "folds=1",
    "model.tuning_epochs=0",
    "train.steps=120",
    "sen.validations=6",
)
SCRATCH_STEPS, SCRATCH = 200, ("train.batch_size=16", "sen.validations=20", "model.depth=1")


def quality(runs: list[Future[dict[str, Any]]], split: str) -> float:
    return mean(own.get("dice") or own["auc"] for own in (run.result()[split] for run in runs))


def show(name: str, arms: dict[str, list[Future[dict[str, Any]]]]) -> None:
    for arm, runs in arms.items():
        costs = (mean(run.result()[key] for run in runs) for key in ("predict_flops", "train_flops"))
        row(name, arm, quality(runs, "val"), quality(runs, "test"), *costs)


def encoder(pool: SideBySide, sources: Path, out: Path, names: Sequence[str] = tuple(SETS)[:4]) -> None:
    for name in names:
        data, cache = packed(sources, out, name), f"run.cache={out / 'cache' / f'cuts-{name}'}"
        arms = {}
        part = f"data.train_fraction={min(MOST_CASES / Dataset.open(data).splits['train'].samples, 1)}"
        for at, (arm, keys) in enumerate(CUTS.items()):
            arms[arm] = pool.seeds(
                data, out / "cuts" / f"{name}-{at}", *QUICK, cache, part, *keys, plain=False
            )
        show(name, arms)


def scratch(pool: SideBySide, sources: Path, out: Path, names: Sequence[str] = tuple(SETS)[3:]) -> None:
    for name in names:
        data, narrow = packed(sources, out, name, 96), ("sen=fixed", "sen.k_max=1")
        with TemporaryDirectory() as folder:
            small = job_for(*PLAIN, *SCRATCH, *narrow, f"data.path={data}", f"run.dir={folder}")
        keys = "sen.k_start=4", f"sen.max_flops={small.architecture.flops}", f"train.steps={SCRATCH_STEPS}"
        arms = {"SEN": pool.seeds(data, out / "scratch" / f"{name}-sen", *SCRATCH, *keys)}
        steps = mean(run.result()["train_flops"] for run in arms["SEN"]) / small.step_flops(
            small.architecture
        )
        arms["Width 1"] = pool.seeds(
            data, out / "scratch" / f"{name}-1", *SCRATCH, *narrow, f"train.steps={steps:.0f}"
        )
        show(name, arms)


def main(sources: Path, out: Path, parts: list[str]) -> None:
    table("Set", "Arm", "Validation", "Test", "FLOPs to predict", "To train")
    with SideBySide() as pool:
        for part in parts:
            {"encoder": encoder, "scratch": scratch}[part](pool, sources, out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:] or ["encoder", "scratch"])
