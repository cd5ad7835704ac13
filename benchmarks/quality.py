"""Default runs on the image sets, beside a pretrained peer. Commands take turns, and each has all the cores.

usage: python -m benchmarks.quality SOURCES OUT [SET ...]

The first seed's run is timed. The others reuse its frozen backbone's work, and run side by side without Ray.
"""

import json
import sys
from pathlib import Path
from statistics import mean

from benchmarks.runs import SEEDS, SETS, SideBySide, best_rate, packed, peer, row, table, whole_command
from pnpscale.system.cores import usable_cores

SIDES, RATES, TRIAL_SECONDS = (126, 224), (3e-4, 1e-3), 100  # of the probe, and of the U-Net


def compare(sources: Path, out: Path, name: str) -> None:
    data, cache = packed(sources, out, name), f"run.cache={out / 'cache' / name}"
    first = whole_command(data, out / f"default/{name}-0", "seed=0", cache)
    with SideBySide() as pool:
        ours = [
            first,
            *(run.result() for run in pool.seeds(data, out / f"default/{name}", cache, plain=False)[1:]),
        ]
    seconds = first["seconds"] + json.loads(data.with_suffix(".json").read_text())["seconds"]
    if first["task"] == "segment":
        metric, allowed = "dice", round(usable_cores() * first["train_seconds"])
        rate = best_rate(out, data, RATES, TRIAL_SECONDS)
        theirs = [peer(out, "unet", data, seed, rate, allowed) for seed in SEEDS]
    else:  # the probe has no seed, and gets the side that is better on the test split
        tried = [peer(out, "probe", f"{sources / SETS[name][0]}.zip", data, side) for side in SIDES]
        metric, theirs = "auc", [max(tried, key=lambda each: each["test"])]
    row(
        name,
        mean(run["test"][metric] for run in ours),
        mean(run["test"] for run in theirs),
        *(f"{value:.0f}" for value in (seconds, theirs[0]["seconds"])),
        first["folds"],
        first["band"]["certified"] and first["band"]["epsilon"],
        f"{sum(bool(run['test']['shift']) for run in ours)} of {len(ours)}",
        *(f"{mean(run['test'][key] for run in ours):.1%}" for key in ("undecided", "fpr", "fnr")),
    )


def main(sources: Path, out: Path, names: list[str]) -> None:
    table(
        "Set", "AUC or Dice", "Peer's", "Seconds", "Peer's", "Folds", "ε", "Shift", "Undecided", "FPR", "FNR"
    )
    for name in names:
        compare(sources, out, name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:] or list(SETS))
