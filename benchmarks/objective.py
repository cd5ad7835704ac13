"""The losses at equal certified error, and the phantoms' band beside that of their Bayes-optimal score.

usage: python -m benchmarks.objective SOURCES OUT
"""

import sys
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

from benchmarks.runs import SideBySide, packed
from pnpscale.band import certify
from pnpscale.data.phantoms import COUNTS, generate, pack_phantoms
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.decode.labels import Label
from pnpscale.run.job import PHANTOM_STEPS
from pnpscale.system.storage import locate

ENTROPY, BAND, REGIONS = ["loss.kind=entropy"], ["loss.kind=band"], ["loss.regions=1"]
# A phantom's label lies in absolute size and contrast, which the default augmentation changes.
SHIFTED_ONLY = ["augment.rotation=0", "augment.zoom=0", "augment.intensity=0", "augment.flip=true"]


def rare_lesions(folder: Path) -> None:
    """Phantoms of which 4% are P in training. The other splits keep enough P to measure with."""
    random, splits = np.random.default_rng(1), {}
    for split, count in COUNTS.items():
        cases = generate(2 * count, random)
        kept = (cases.labels == Label.NOT_P) | (random.random(2 * count) < (0.045 if split == "train" else 1))
        splits[split] = [
            Sample(f"{split}{key}", cases.images[key, ..., None], cases.labels[key], key)
            for key in np.flatnonzero(kept)
        ]
    write_dataset(locate(folder), "classify", ["lesion"], splits).commit()


def bayes_undecided(folder: Path) -> float:
    truth = pd.read_csv(folder / "truth.csv").query("label < 2")
    calibration, test = (truth[truth["split"] == split] for split in ("calibration", "test"))
    band = certify(calibration["bayes_score"], calibration["label"])
    return test["bayes_score"].between(band.lower, band.upper).mean()


def main(sources: Path, out: Path) -> None:
    phantoms, rare = out / "data/phantoms", out / "data/rare"
    for folder, make in ((phantoms, lambda folder: pack_phantoms(locate(folder))), (rare, rare_lesions)):
        if not (folder / "dataset.json").exists():
            make(folder)
    sets = {
        phantoms: (
            PHANTOM_STEPS,
            {"entropy": ENTROPY, "band": BAND, "regions": REGIONS, "shifted-only": SHIFTED_ONLY},
        ),
        rare: (600, {"entropy": ENTROPY, "unrepeated": [*ENTROPY, "data.least_share=0"]}),
        packed(sources, out, "pneumonia", 32): (800, {"entropy": ENTROPY, "band": BAND, "regions": REGIONS}),
    }
    print(
        "| Set | Loss | Validation AUC | Undecided | Youden's J | Undecided on test |\n" + "| --- " * 6 + "|"
    )
    with SideBySide() as pool:
        runs = {
            (data, arm): pool.seeds(data, out / "objective" / data.name / arm, f"train.steps={steps}", *keys)
            for data, (steps, arms) in sets.items()
            for arm, keys in arms.items()
        }
        for (data, arm), futures in runs.items():
            cells = (
                mean(future.result()[split][name] for future in futures)
                for split, name in (
                    ("val", "auc"),
                    ("val", "undecided"),
                    ("val", "youden_j"),
                    ("test", "undecided"),
                )
            )
            print(
                "| {} | {} | {:.3f} | {:.1%} | {:.2f} | {:.1%} |".format(data.name, arm, *cells), flush=True
            )
    print(f"The Bayes-optimal score leaves {bayes_undecided(phantoms):.1%} of the test phantoms undecided.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
