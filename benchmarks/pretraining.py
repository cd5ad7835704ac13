"""Pneumonia from scratch and after each self-supervised objective, with 2%, 10% and all of the labels.

usage: python -m benchmarks.pretraining SOURCES OUT [SIDE PRETRAINING_STEPS STEPS_WITH_ALL_LABELS]
"""

import sys
from pathlib import Path
from statistics import mean

import pandas as pd

from benchmarks.runs import SEEDS, SideBySide, packed, row, table
from pnpscale.system.errors import Diverged

OBJECTIVES = ("sigreg", "dino", "dino-koleo")
# A soft teacher and stronger augmentation, which is where the second post's collapse appears.
SOFT = "ssl.temperature=0.07", "augment.zoom=0.5", "augment.shift=0.2", "augment.intensity=0.6"
MONITORS = "val_probe_auc", "val_effective_rank", "val_distance", "val_teacher_entropy"


def last_validation(run: Path) -> pd.Series:
    return pd.read_json(run / "metrics.jsonl", lines=True).dropna(subset="val_distance").iloc[-1]


def main(sources: Path, out: Path, side: int, steps: int, all_steps: int) -> None:
    data, out = packed(sources, out, "pneumonia", side), out / f"pretraining-{side}"
    arms = {name: [f"ssl={name}", f"train.steps={steps}"] for name in OBJECTIVES}
    arms |= {f"{name}-soft": [*arms[name], *SOFT] for name in OBJECTIVES[1:]}
    with SideBySide() as pool:
        pretrained = {
            name: pool.seeds(data, out / name, *keys, "sen.validations=10", command="pretrain")
            for name, keys in arms.items()
        }
        table("Objective", "Collapsed", "Untrained probe", *MONITORS)
        for name, futures in pretrained.items():
            runs = [future.result() for future in futures if not isinstance(future.exception(), Diverged)]
            ends = pd.DataFrame(last_validation(out / f"{name}-{seed}") for seed in SEEDS)
            row(
                name,
                len(SEEDS) - sum(not run["collapsed"] for run in runs),
                mean(run["untrained"]["probe_auc"] for run in runs) if runs else "",
                *(ends[key].mean() if key in ends else "" for key in MONITORS),
            )

        def schedules(start: str, fraction: float) -> dict[str, list[str]]:
            if fraction == 1:
                return {"usual": [f"train.steps={all_steps}"]}
            own = {"slow": ["train.learning_rate=0.0005"]} if fraction < 0.1 else {}
            longer = {"long": [f"train.steps={round(3200 * fraction**0.5)}"]} if start == "scratch" else {}
            return {"usual": []} | own | longer

        tuned = {
            (start, fraction): {
                name: pool.seeds(
                    data,
                    out / f"{start}-{fraction}-{name}",
                    f"data.label_fraction={fraction}",
                    "sen.validations=10",
                    *keys,
                    *([] if start == "scratch" else [f"init={out / start}-{{seed}}"]),
                )
                for name, keys in schedules(start, fraction).items()
            }
            for fraction in (0.02, 0.1, 1)
            for start in ("scratch", *OBJECTIVES)
        }
        table("Start", "Labels", "Schedule", "Test AUC", *(f"Seed {seed}" for seed in SEEDS))
        for (start, fraction), tried in tuned.items():
            runs = {name: [future.result() for future in futures] for name, futures in tried.items()}
            best = min(runs, key=lambda name: mean(run["val"]["loss"] for run in runs[name]))
            aucs = [run["test"]["auc"] for run in runs[best]]
            row(start, f"{fraction:.0%}", best, mean(aucs), *aucs)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *map(int, sys.argv[3:] or (32, 600, 707)))
