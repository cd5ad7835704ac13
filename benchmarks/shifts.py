"""The default image models on their test split, on other organs, and on batches like their calibration cases.

usage: python -m benchmarks.shifts SOURCES OUT, after benchmarks.quality
"""

import itertools
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch

import pnpscale
from benchmarks.runs import SEEDS, SETS, command, packed, row, saved, table
from pnpscale.data.dataset import Dataset
from pnpscale.data.phantoms import generate
from pnpscale.decode.files import list_images
from pnpscale.deploy.bundle import Bundle, load_bundle
from pnpscale.model.safeguards import views_of
from pnpscale.system.storage import locate
from tests.harness import held_out

OTHER_IMAGES = 50
UNSHIFTED = ("malignant", "breast_ultrasound", "nuclei")  # whose test split `pack` drew at random
SIZES, PREVALENCES, DRAWS = (30, 60, 300, 3000, 100_000), (0, 0.1, 0.5, 0.9, 1), 20
PHANTOMS, AT_ONCE = 120_000, 200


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


def false_alarms(bundle: Bundle, views: np.ndarray, labels: np.ndarray) -> dict[str, list[bool]]:
    """By size, which batches are flagged. No case is drawn twice, so each is as a new batch would be."""
    random, reference = np.random.default_rng(0), bundle.safeguards.reference
    classes, flagged = [np.flatnonzero(labels == label) for label in (0, 1)], defaultdict(list)
    for size, prevalence in itertools.product(SIZES, PREVALENCES):
        counts = size - round(size * prevalence), round(size * prevalence)
        if all(count <= len(own) for count, own in zip(counts, classes, strict=True)):
            for _ in range(DRAWS if size < 10_000 else 1):
                chosen = [
                    random.choice(own, count, False) for own, count in zip(classes, counts, strict=True)
                ]
                flagged[str(size)].append(not reference.explains(views[np.concatenate(chosen)]))
    return flagged


@torch.no_grad()
def alarms_on_test_split(data: Path, run: Path) -> dict[str, list[bool]]:
    bundle = load_bundle(locate(run))
    return false_alarms(bundle, *held_out(bundle, Dataset.open(data), "test", 16).views(bundle.model)[:2])


@torch.no_grad()
def alarms_on_new_phantoms(run: Path) -> dict[str, list[bool]]:
    """No real set has so many unused cases."""
    bundle, random, views, labels = load_bundle(locate(run)), np.random.default_rng(1), [], []
    scorer = bundle.task.scorer(bundle.model, bundle.inputs)
    for _ in range(PHANTOMS // AT_ONCE):
        cases = generate(AT_ONCE, random)
        views.append(views_of(scorer({"images": torch.from_numpy(cases.images)[..., None] / 255})))
        labels.append(cases.labels)
    return false_alarms(bundle, np.concatenate(views), np.concatenate(labels))


def main(sources: Path, out: Path) -> None:
    table(
        "Set", "Shift", "Undecided", "Errors", "Plain band's", "Own unfamiliar", "Other organs", "Each alone"
    )
    alarms = {}
    for name in SETS:
        data = packed(sources, out, name)
        runs = [out / f"default/{data.name}-{seed}" for seed in SEEDS]
        tests = [json.loads((run / "summary.json").read_text())["test"] for run in runs]
        others = [saved(run / "others.json", on_other_sets, sources, name, run) for run in runs]
        organs = np.array([[each[key] for key in sorted(each)] for each in others])
        if name in UNSHIFTED:
            alarms[name] = [saved(run / "flagged.json", alarms_on_test_split, data, run) for run in runs]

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
    alarms["phantoms"] = []
    for seed in SEEDS:
        if not ((run := out / f"default/phantoms-{seed}") / "summary.json").exists():
            command("train", f"run.dir={run}", f"seed={seed}", "run.report=false")
        alarms["phantoms"].append(saved(run / "flagged.json", alarms_on_new_phantoms, run))
    table("Set", "Cases in a batch", "Batches", "Flagged")
    for name, seeds in alarms.items():
        for size in seeds[0]:
            flagged = [batch for each in seeds for batch in each[size]]
            row(name, size, len(flagged), f"{mean(flagged):.1%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
