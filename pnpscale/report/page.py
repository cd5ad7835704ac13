"""`report.html`: one self-contained page about a model on held-out cases, and about its training."""

import json
from collections import Counter
from functools import partial
from typing import Any

from upath import UPath

from pnpscale.band import Band
from pnpscale.journal import Follower
from pnpscale.report import figures, words
from pnpscale.report.figures import Table, drawn
from pnpscale.report.pictures import COLOURS
from pnpscale.report.templates import render
from pnpscale.storage import write_csv, write_whole

WIDE, SQUARE, SMALL, MAP = (9.6, 3.0), (3.2, 3.0), (3.2, 2.2), (6.4, 4.2)
MONITORS = {
    "probe_auc": "Linear probe's AUC",
    "distance": "Distance between samples",
    "effective_rank": "Effective rank",
    "std_logits": "Deviation of logits",
    "teacher_entropy": "Teacher's entropy",
    "student_entropy": "Student's entropy",
}
SHIFT_COLUMNS = ("dice", "auc", "accuracy", "undecided", "fpr", "fnr", "unfamiliar")


def write_run_report(run: UPath) -> None:
    summary = json.loads((run / "summary.json").read_bytes())
    edits = [edit for edit in Follower(run / "edits.jsonl").new_records() if edit["action"] != "skip"]
    records = Follower(run / "metrics.jsonl").new_records()
    counts, folder = _group_counts(summary["layers"], edits), run / "report"
    tall = WIDE[0], 0.7 + 0.2 * len(counts)
    training = summary | {
        "loss": drawn(folder, "loss", _losses(records, edits), figures.loss, WIDE),
        "growth": drawn(folder, "growth", counts, partial(figures.growth, summary["steps"]), tall),
    }
    assessment = json.loads((folder / "assessment.json").read_bytes())
    if summary["task"] == "pretrain":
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
            monitors.append(drawn(run / "report", name, {"step": steps, "value": values}, draw, SMALL))
    page = render(
        "pretraining.html", training=training, words=words, monitors=monitors, map=_map(run, assessment)
    )
    write_whole(run / "report.html", page.encode())


def _map(out: UPath, assessment: dict[str, Any]) -> str:
    points = assessment["features"]
    return drawn(out / "report", "features", points, figures.feature_map, MAP) if points else ""


def write_report(out: UPath, assessment: dict[str, Any], training: dict[str, Any] | None = None) -> None:
    band, folder, tables = Band(**assessment["band"]), out / "report", assessment["tables"]
    columns = [name for name in SHIFT_COLUMNS if name in assessment["metrics"]]
    rows = (
        [shift, *(metrics[name] for name in columns)]
        for shift, metrics in (assessment["shifted"] | assessment["modalities"]).items()
    )
    write_csv(folder / "shifts.csv", ["shift", *columns], rows)
    curves = {"roc": figures.roc, "reliability": figures.reliability, "risk_coverage": figures.risk_coverage}
    page = render(
        "report.html",
        **{"audit": [], "left_out": ""} | assessment | {"band": band},
        training=training,
        words=words,
        map=_map(out, assessment),
        colours=COLOURS,
        shift_columns=columns,
        histogram=drawn(folder, "scores", tables["scores"], partial(figures.scores, band), WIDE),
        curves=[drawn(folder, name, tables[name], draw, SQUARE) for name, draw in curves.items()],
    )
    write_whole(out / "report.html", page.encode())


def _losses(records: list[dict[str, Any]], edits: list[dict[str, Any]]) -> Table:
    table = {name: [record.get(name) for record in records] for name in ("step", "loss", "val_loss")}
    for name, action in (("grown", "grow"), ("pruned", "prune")):
        counts = Counter(edit["step"] for edit in edits if edit["action"] == action for _ in edit["groups"])
        table[name] = [counts[step] for step in table["step"]]
    return table


def _group_counts(layers: dict[str, Any], edits: list[dict[str, Any]]) -> Table:
    """Each layer's groups from each step on, worked back from the last."""
    table: Table = {"step": sorted({0, *(edit["step"] for edit in edits)})}
    for name, layer in layers.items():
        changes = [
            (edit["step"], len(edit["groups"]) * (1 if edit["action"] == "grow" else -1))
            for edit in edits
            if edit["layer"] == name
        ]
        table[name] = [layer["active"] - sum(by for at, by in changes if at > step) for step in table["step"]]
    return table
