"""Pneumonia with a pretrained ResNet-18 as the tokenizer. Its weights are downloaded, unless they are cached.

usage: python -m benchmarks.backbone SOURCES OUT SIDE STEPS
"""

import sys
from pathlib import Path
from statistics import mean

from benchmarks.runs import SEEDS, SideBySide, packed, row, table

KEYS = "model.backbone=resnet18.a1_in1k", "train.batch_size=32", "sen.validations=1"


def main(sources: Path, out: Path, side: int, steps: int) -> None:
    data, cells = packed(sources, out, "pneumonia", side), []
    table("Seed", "Validation AUC", "Test AUC", "Accuracy", "J")
    with SideBySide() as pool:
        runs = pool.seeds(data, out / f"backbone/{side}-{steps}", *KEYS, f"train.steps={steps}")
        for seed, run in zip(SEEDS, (future.result() for future in runs), strict=True):
            cells.append(
                [run["val"]["auc"], *(run["test"][name] for name in ("auc", "accuracy", "youden_j"))]
            )
            row(seed, *cells[-1])
    row("mean", *map(mean, zip(*cells, strict=True)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *map(int, sys.argv[3:]))
