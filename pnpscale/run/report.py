"""The `report.html` of a run, which also tells of its training."""

import json
from collections import Counter
from functools import partial
from typing import Any

from upath import UPath

from pnpscale.band import Band
from pnpscale.evaluation import figures, wording
from pnpscale.evaluation.questions import page_folder
from pnpscale.evaluation.report import SMALL, WIDE, features_figure, write_overview, write_report
from pnpscale.render.figures import Columns, saved_figure
from pnpscale.render.templates import render
from pnpscale.system.journal import Follower
from pnpscale.system.storage import write_whole

MONITORS = {
    "probe_auc": "Linear probe's AUC",
    "distance": "Distance between samples",
    "effective_rank": "Effective rank",
    "std_logits": "Deviation of logits",
    "teacher_entropy": "Teacher's entropy",
    "student_entropy": "Student's entropy",
}


def write_run_report(run: UPath) -> None:
    summary = json.loads((run / "summary.json").read_bytes())
    edits = [edit for edit in Follower(run / "edits.jsonl").new_records() if edit["action"] != "skip"]
    records = Follower(run / "metrics.jsonl").new_records()
    counts, folder = _group_counts(summary["layers"], edits), run / "report"
    tall = WIDE[0], 0.7 + 0.2 * len(counts)
    training = summary | {
        "loss": saved_figure(folder, "loss", _losses(records, edits), figures.loss, WIDE),
        "growth": saved_figure(folder, "growth", counts, partial(figures.growth, summary["steps"]), tall),
    }
    if costs := _costs(summary, records, edits):
        training["cost"] = saved_figure(folder, "cost", costs, figures.cost, (WIDE[0] / 2, WIDE[1]))
    if questions := summary.get("questions"):
        for name in questions:
            if (path := page_folder(run, name) / "report" / "assessment.json").exists():
                write_report(page_folder(run, name), json.loads(path.read_bytes()))
        bands = {name: Band(**own["band"]) for name, own in questions.items()}
        metrics = {name: own["test"] or own["val"] for name, own in questions.items()}
        return write_overview(run, bands, metrics, summary["audit"], training)
    assessment = json.loads((folder / "assessment.json").read_bytes())
    if "band" not in summary:
        _write_pretraining(run, assessment, training, [record for record in records if "val_loss" in record])
    else:
        write_report(run, assessment, training)


def _write_pretraining(
    run: UPath, assessment: dict[str, Any], training: dict[str, Any], records: list[dict[str, Any]]
) -> None:
    monitors, steps = [], [record["step"] for record in records]
    for name, title in MONITORS.items():
        if any(values := [record.get(f"val_{name}") for record in records]):
            draw = partial(figures.monitor, title, training["untrained"].get(name), training["best_step"])
            monitors.append(saved_figure(run / "report", name, {"step": steps, "value": values}, draw, SMALL))
    page = render(
        "pretraining.html",
        training=training,
        words=wording,
        monitors=monitors,
        map=features_figure(run, assessment),
    )
    write_whole(run / "report.html", page.encode())


def _losses(records: list[dict[str, Any]], edits: list[dict[str, Any]]) -> Columns:
    table = {name: [record.get(name) for record in records] for name in ("step", "loss", "val_loss")}
    for name, action in (("grown", "grow"), ("pruned", "prune")):
        counts = Counter(edit["step"] for edit in edits if edit["action"] == action for _ in edit["groups"])
        table[name] = [counts[step] for step in table["step"]]
    return table


def _costs(summary: dict[str, Any], records: list[dict[str, Any]], edits: list[dict[str, Any]]) -> Columns:
    """Validation error against FLOPs: of the encoder's cuts, or else of a model that was pruned."""
    if tried := (summary.get("encoder") or {}).get("tried"):
        return {name: [each[name] for each in tried] for name in ("flops", "error")}
    if not any(edit["action"] == "prune" for edit in edits):
        return {}
    latest = {record["flops"]: record["val_loss"] for record in records if "flops" in record}
    return {"flops": list(latest), "error": list(latest.values())} if latest else {}


def _group_counts(layers: dict[str, Any], edits: list[dict[str, Any]]) -> Columns:
    """Each layer's groups from each step on, worked back from the last."""
    table: Columns = {"step": sorted({0, *(edit["step"] for edit in edits)})}
    for name, layer in layers.items():
        changes = [
            (edit["step"], len(edit["groups"]) * (1 if edit["action"] == "grow" else -1))
            for edit in edits
            if edit["layer"] == name
        ]
        table[name] = [layer["active"] - sum(by for at, by in changes if at > step) for step in table["step"]]
    return table
