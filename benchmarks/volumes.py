"""Default runs on volumes and on several questions, and the memory that a large CT takes.

usage: python -m benchmarks.volumes SOURCES OUT [hippocampus] [vessels] [findings] [large]

Each is one seed's whole commands.
"""

import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.runs import best_rate, command, peer, row, saved, table, watched, whole_command
from pnpscale.decode.volumes import write_mask
from pnpscale.system.cores import usable_cores

FINDINGS, LARGE, SCANS = ("DR", "MH", "TSLN", "ODC"), (300, 512, 512), 3
RATES, TRIAL_SECONDS = (1e-3, 3e-3, 1e-2), 90  # of MONAI's UNet


def trained(source: Path, folder: Path, *keys: str) -> dict[str, Any]:
    def pack() -> dict[str, Any]:
        began = time.monotonic()
        command("pack", f"source={source}", f"out={folder / 'data'}", *keys)
        return {"seconds": time.monotonic() - began}

    packing, run = saved(folder / "pack.json", pack), whole_command(folder / "data", folder / "run")
    return run | {"seconds": run["seconds"] + packing["seconds"]}


def hippocampus(sources: Path, out: Path) -> None:
    run = trained(sources / "hippocampus.zip", out / "hippocampus", "task=segment", "questions=[1,2]")
    row("Hippocampus", run["test"]["dice"], run["seconds"])
    data, allowed = out / "hippocampus/data", round(2 * usable_cores() * run["seconds"])
    theirs = peer(out, "unet", data, 0, best_rate(out, data, RATES, TRIAL_SECONDS), allowed)
    row("MONAI's UNet, given twice the time", theirs["test"], theirs["seconds"])


def vessels(sources: Path, out: Path) -> None:
    run = trained(sources / "vesselmnist3d.npz", out / "vessels", "positive=1")
    row("VesselMNIST3D", run["test"]["auc"], run["seconds"])


def findings(sources: Path, out: Path) -> None:
    source = sources / "fundus_findings.zip"
    run = trained(source, out / "findings", f"questions=[{','.join(FINDINGS)}]")
    row("Four findings in one model", run["test"]["auc"], run["seconds"])
    each = [trained(source, out / name, f"label_column={name}", "positive=1") for name in FINDINGS]
    row("In four models", mean(own["test"]["auc"] for own in each), sum(own["seconds"] for own in each))


def large(_: Path, out: Path) -> None:
    source, random = out / "large/source", np.random.default_rng(0)
    for at in range(0 if source.exists() else SCANS):
        mask, corner = np.zeros(LARGE, np.uint8), random.integers(50, 200, 3)
        mask[*(slice(start, start + 60) for start in corner)] = 1
        tissue = np.kron(random.integers(-900, 100, (15, 16, 16), np.int16), np.ones((20, 32, 32), np.int16))
        scan = tissue + np.int16(1000) * mask
        for kind, array in (("imagesTr", scan), ("labelsTr", mask)):
            (source / kind).mkdir(parents=True, exist_ok=True)
            write_mask(f"{source}/{kind}/ct{at}.nii.gz", array, np.eye(3, 4)[::-1])
    data, run = f"{out}/large/data", f"{out}/large/run"
    for name, *keys in (
        ("pack", f"source={source}", f"out={data}", "task=segment", "group=none", "test_fraction=0"),
        (
            "train",
            f"data.path={data}",
            f"run.dir={run}",
            "train.steps=4",
            "sen.validations=1",
            "run.report=false",
        ),
        ("predict", f"model={run}", f"source={source}/imagesTr/ct0.nii.gz", f"out={out}/large/masks"),
    ):
        own = saved(out / f"large/{name}.json", watched, "-m", f"pnpscale.{name}", *keys)
        row(f"GiB of {name}, for a CT of 512×512×300", own["GiB"], own["seconds"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (hippocampus, vessels, findings, large)}
    table("Work", "Dice, AUC or GiB", "Seconds")
    for name in sys.argv[3:] or parts:
        parts[name](Path(sys.argv[1]), Path(sys.argv[2]) / "volumes")
