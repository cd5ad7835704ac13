"""The default image models on their test split, on other organs, and on batches like their calibration cases.

usage: python -m benchmarks.shifts SOURCES OUT, after benchmarks.quality
"""

import json
import sys
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch

import pnpscale
from benchmarks.runs import SEEDS, SETS, packed, row, saved, table
from pnpscale.band.shift import count_below
from pnpscale.data.dataset import Dataset
from pnpscale.decode.files import list_images
from pnpscale.deploy.bundle import load_bundle
from pnpscale.system.storage import locate
from tests.harness import held_out

OTHER_IMAGES = 50
UNSHIFTED = ("malignant", "breast_ultrasound", "nuclei")  # whose test split `pack` drew at random
SIZES, PREVALENCES, DRAWS = (30, 300, 3000, 100_000), (0, 0.1, 0.5, 0.9, 1), 20


def on_other_sets(sources: Path, name: str, run: Path) -> dict[str, Any]:
    """By set, the shares that are undecided in a batch, and unfamiliar each by itself."""
    model, shares = pnpscale.load(run), {}
    for other in {file for file, _ in SETS.values()} - {SETS[name][0]}:
        files = [file for file in list_images(f"{sources / other}.zip") if "mask" not in file.name]
        chosen = np.random.default_rng(1).permutation(len(files))[:OTHER_IMAGES]
        answers = [(each.decision, each.reason) for each in model.stream([files[at] for at in chosen])]
        shares[other] = [
            mean(decision == "undecided" for decision, _ in answers),
            mean("unlike" in reason for _, reason in answers),
        ]
    return shares


@torch.no_grad()
def false_alarms(data: Path, run: Path) -> dict[str, Any]:
    """By size, the share flagged of batches that are drawn from the test split."""
    bundle, dataset, random = load_bundle(locate(run)), Dataset.open(data), np.random.default_rng(0)
    cases = held_out(bundle, dataset, "test", 16)
    (views, labels, _), reference = cases.views(bundle.model), bundle.safeguards.reference
    below = np.stack([count_below(reference.edges, case[None]) for case in views]).astype(np.float32)

    def flagged(size: int, prevalence: float) -> bool:
        weights = np.where(labels, prevalence, 1 - prevalence) / np.bincount(labels)[labels] + 1e-12
        times = random.multinomial(size, weights / weights.sum())
        return bool(reference.shift_of(np.tensordot(times, below, 1), size))

    return {
        str(size): mean(
            flagged(size, share) for share in PREVALENCES for _ in range(DRAWS if size < 1000 else 2)
        )
        for size in SIZES
    }


def main(sources: Path, out: Path) -> None:
    table(
        "Set", "Shift", "Undecided", "Errors", "Plain band's", "Own unfamiliar", "Other organs", "Each alone"
    )
    alarms = []
    for name in SETS:
        data = packed(sources, out, name)
        runs = [out / f"default/{data.name}-{seed}" for seed in SEEDS]
        tests = [json.loads((run / "summary.json").read_text())["test"] for run in runs]
        others = [saved(run / "others.json", on_other_sets, sources, name, run) for run in runs]
        organs = np.array([[each[key] for key in sorted(each)] for each in others])
        alarms += [saved(run / "alarms.json", false_alarms, data, run) for run in runs if name in UNSHIFTED]

        def figures(results: list[dict[str, Any]], *keys: str) -> str:
            return ", ".join(f"{mean(each[key] for each in results):.1%}" for key in keys)

        row(
            name,
            f"{sum(bool(test['shift']) for test in tests)} of {len(tests)}",
            figures(tests, "undecided"),
            figures(tests, "fpr", "fnr"),
            figures([test["plain_band"] for test in tests], "fpr", "fnr"),
            figures(tests, "unfamiliar"),
            *(f"{share:.1%}" for share in organs.mean(0).min(0)),
        )
    for size in map(str, SIZES):
        print(f"Flagged of batches of {size}: {mean(each[size] for each in alarms):.1%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
