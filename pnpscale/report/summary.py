"""A finished run in a few lines."""

import json
from typing import Any

from pnpscale.band import cases_needed
from pnpscale.job import Job
from pnpscale.journal import Follower


def summary_text(job: Job) -> str:
    summary = json.loads((job.folder / "summary.json").read_bytes())
    edits = Follower(job.folder / "edits.jsonl").new_records()
    grown, pruned = (
        sum(len(edit["groups"]) for edit in edits if edit["action"] == action) for action in ("grow", "prune")
    )
    lines = [
        "",
        f"Trained {summary['steps']:,} steps in {summary['train_seconds']:.0f} s.",
        f"Size   {job.architecture.parameters:,} → {summary['parameters']:,} parameters; "
        f"groups grown {grown}, pruned {pruned}",
        *_band_lines(summary["band"]),
        *_test_lines(summary["test"], summary["band"]),
        f"Model  {job.folder / 'model'}",
    ]
    return "\n".join(lines)


def _band_lines(band: dict[str, Any]) -> list[str]:
    limits = f"Band   not-P below {band['lower']:.4g}, P above {band['upper']:.4g}, undecided between"
    error, confidence = 100 * band["epsilon"], 100 * (1 - band["delta"])
    if band["certified"]:
        return [limits, f"       certified: each error at most {error:g}%, with {confidence:g}% confidence"]
    needed = cases_needed(band["epsilon"], band["delta"])
    have = f"{band['negatives']} not-P and {band['positives']} P"
    return [limits, f"       NOT certified: that takes {needed} calibration cases of each class, not {have}"]


def _test_lines(test: dict[str, Any] | None, band: dict[str, Any]) -> list[str]:
    if test is None:
        return ["Test   the data has no test split"]
    names = {"dice": "Dice", "iou": "IoU"} if "dice" in test else {"auc": "AUC", "accuracy": "accuracy"}
    rates = {"undecided": "undecided", "fpr": "not-P called P", "fnr": "P called not-P"}
    lines = [
        "Test   "
        + ", ".join(f"{name} {test[key]:.3f}" for key, name in names.items() if test[key] is not None),
        "       "
        + ", ".join(f"{name} {test[key]:.1%}" for key, name in rates.items() if test[key] is not None),
    ]
    if band["certified"] and max(test["fpr"] or 0, test["fnr"] or 0) > band["epsilon"]:
        lines.append(
            "       above the certified limit: by chance, or the test cases differ from the calibration cases"
        )
    return lines
