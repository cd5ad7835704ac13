"""Default runs without folds, with the encoder as it comes and fine-tuned.

usage: python -m benchmarks.tuning SOURCES OUT [SET ...]
"""

import sys
from pathlib import Path
from statistics import mean

from benchmarks.runs import SideBySide, packed, row, table

EPOCHS = {"breast_ultrasound": 6, "pneumonia": 2}  # a GPU's default is 6 for both


def main(sources: Path, out: Path, names: list[str]) -> None:
    table("Set", "Epochs", "Validation", "Its loss", "Test", "Test, by seed")
    with SideBySide() as pool:
        runs = {
            (name, epochs): pool.seeds(
                packed(sources, out, name),
                out / f"tuning/{name}-{epochs}",
                "folds=1",
                f"model.tuning_epochs={epochs}",
                f"run.cache={out / 'cache' / name}",
                plain=False,
            )
            for name in names
            for epochs in (EPOCHS[name], 0)
        }
        for arm, futures in runs.items():
            done = [future.result() for future in futures]
            metric = "dice" if done[0]["task"] == "segment" else "auc"
            figures = ("val", metric), ("val", "loss"), ("test", metric)
            means = (mean(run[split][key] for run in done) for split, key in figures)
            row(*arm, *means, ", ".join(f"{run['test'][metric]:.3f}" for run in done))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:] or list(EPOCHS))
