"""Default runs on the image sets, beside ResNet-18 or UNet. Runs take turns, and each has all the cores.

usage: python -m benchmarks.quality SOURCES OUT [SET ...]
"""

import sys
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks import peers
from benchmarks.runs import SEEDS, SETS, packed, row, saved, table, whole_command
from pnpscale.data.dataset import Dataset

# A peer's normalisation and peak learning rate, which are chosen by the first seed's validation score.
RECIPES = {
    "classify": (("batch", 1e-3), ("batch", 4e-3)),
    "segment": (("instance", 4e-3), ("batch", 4e-3), ("batch", 1.5e-2)),
}
TUNED_ON = {"tuberculosis": "brain_mri", "retinopathy_idrid": "brain_mri"}  # their validation says little


def compare(sources: Path, out: Path, name: str) -> None:
    data = packed(sources, out, name)
    task = Dataset.open(data).task
    metric = "dice" if task == "segment" else "auc"

    def peer(data: Path, seed: int, norm: str, rate: float) -> dict[str, Any]:
        return saved(
            out / f"peers/{data.name}-{seed}-{norm}-{rate}.json", peers.train, data, seed, norm, rate
        )

    tuning = packed(sources, out, TUNED_ON.get(name, name))
    recipe = max(RECIPES[task], key=lambda recipe: peer(tuning, SEEDS[0], *recipe)["val"][metric])
    pairs = [
        (whole_command(data, out / f"default/{data.name}-{seed}", f"seed={seed}"), peer(data, seed, *recipe))
        for seed in SEEDS
    ]
    ours, theirs = zip(*pairs, strict=True)

    def tested(runs: tuple[dict[str, Any], ...], key: str) -> float | str:
        return mean(run["test"][key] for run in runs) if key in runs[0]["test"] else ""

    seconds = [mean(run["train_seconds"] for run in runs) for runs in (ours, theirs)]
    row(
        data.name,
        *(tested(runs, key) for key in (metric, "accuracy") for runs in (ours, theirs)),
        *(tested(ours, key) for key in ("undecided", "fpr", "fnr")),
        *seconds,
        seconds[0] / seconds[1],
        mean(run["seconds"] for run in ours),
        "{}, {}".format(*recipe),
    )


def main(sources: Path, out: Path, names: list[str]) -> None:
    quality = "AUC or Dice", "Peer's", "Accuracy", "Peer's", "Undecided", "FPR", "FNR"
    table("Set", *quality, "Training s", "Peer's", "Ratio", "Command s", "Peer's recipe")
    for name in names:
        compare(sources, out, name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:] or list(SETS))
