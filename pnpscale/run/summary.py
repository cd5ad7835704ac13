"""A finished run in a few lines."""

import json
from typing import Any

from pnpscale.band import Band
from pnpscale.evaluation.questions import band_lines, figure_lines
from pnpscale.evaluation.wording import (
    cut_text,
    guarantee,
    left_out_text,
    metric_lines,
    pretraining_lines,
    thresholds,
)
from pnpscale.render.text import labelled
from pnpscale.run.job import Job
from pnpscale.system.journal import Follower

WIDE = 0.4  # an undecided share at which a looser limit is worth pointing out


def summary_text(job: Job) -> str:
    """Also draws the report, if that has not been done."""
    summary = json.loads((job.folder / "summary.json").read_bytes())
    edits = Follower(job.folder / "edits.jsonl").new_records()
    grown, pruned = (
        sum(len(edit["groups"]) for edit in edits if edit["action"] == action) for action in ("grow", "prune")
    )
    size = f"{job.architecture.parameters:,} → {summary['parameters']:,} parameters"
    parts = {
        "Size": [f"{size}; groups grown {grown}, pruned {pruned}", cut_text(summary.get("encoder"))],
        **_results(job, summary),
        "Model": [str(job.folder / "model")],
    }
    if (job.folder / "report").exists():
        if not (job.folder / "report.html").exists():
            from pnpscale.run.report import write_run_report  # matplotlib is slow to import

            write_run_report(job.folder)
        parts["Report"] = [str(job.folder / "report.html")]
    steps = summary["steps"] * summary.get("folds", 1)
    return f"\nTrained {steps:,} steps in {summary['train_seconds']:.0f} s.\n{labelled(parts)}"


def _results(job: Job, summary: dict[str, Any]) -> dict[str, list[str]]:
    if not job.task.labelled:
        return {
            "Result": pretraining_lines(summary),
            "Next": [f"python -m pnpscale.train init={job.folder} data.path=..."],
        }
    audit = [*summary.get("audit", ()), left_out_text(summary.get("left_out", {}))]
    if questions := summary.get("questions"):
        tested = {name: own["test"] for name, own in questions.items() if own["test"]}
        bands = {name: Band(**own["band"]) for name, own in questions.items()}
        return {"Band": band_lines(bands), "Test": figure_lines(tested), "Audit": audit}
    band = Band(**summary["band"])
    return {
        "Band": [thresholds(band), guarantee(band), *_looser(summary, band)],
        "Folds": metric_lines(summary["out_of_fold"])[:1] if "out_of_fold" in summary else [],
        "Test": metric_lines(summary["test"]) if summary["test"] else ["the data has no test split"],
        "Audit": audit,
    }


def _looser(summary: dict[str, Any], band: Band) -> list[str]:
    table = summary.get("other_limits", {})
    options = zip(table.get("epsilon", ()), table.get("undecided", ()), strict=True)
    narrow = [(epsilon, share) for epsilon, share in options if epsilon > band.epsilon and share < WIDE]
    if not narrow or (summary["val"]["undecided"] or 0) < WIDE:
        return []
    return [f"calibrate with band.epsilon={narrow[0][0]} would leave {narrow[0][1]:.0%} undecided."]
