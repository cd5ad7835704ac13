"""`report.html`: one self-contained page about a model on held-out cases."""

from functools import partial
from typing import Any

from upath import UPath

from pnpscale.band import Band
from pnpscale.evaluation import figures, wording
from pnpscale.evaluation.questions import band_lines, page_folder
from pnpscale.render.figures import saved_figure
from pnpscale.render.pictures import COLOURS
from pnpscale.render.templates import render
from pnpscale.system.storage import write_csv, write_whole

WIDE, SQUARE, SMALL, MAP = (9.6, 3.0), (3.2, 3.0), (3.2, 2.2), (6.4, 4.2)
SHIFT_COLUMNS = ("dice", "auc", "accuracy", "undecided", "fpr", "fnr", "unfamiliar")


def features_figure(out: UPath, assessment: dict[str, Any]) -> str:
    points = assessment["features"]
    return saved_figure(out / "report", "features", points, figures.feature_map, MAP) if points else ""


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
        words=wording,
        map=features_figure(out, assessment),
        colours=COLOURS,
        shift_columns=columns,
        histogram=saved_figure(folder, "scores", tables["scores"], partial(figures.scores, band), WIDE),
        curves=[saved_figure(folder, name, tables[name], draw, SQUARE) for name, draw in curves.items()],
    )
    write_whole(out / "report.html", page.encode())


def write_overview(
    out: UPath,
    bands: dict[str, Band],
    metrics: dict[str, Any],
    audit: list[str],
    training: dict[str, Any] | None = None,
) -> None:
    """For several questions, with a link to the report of each."""
    pages = {name: page_folder(out, name) / "report.html" for name in metrics}
    page = render(
        "questions.html",
        guarantees=band_lines(bands),
        metrics=metrics,
        columns=[name for name in SHIFT_COLUMNS if name in next(iter(metrics.values()))],
        pages={name: "/".join(path.parts[-3:]) for name, path in pages.items() if path.exists()},
        audit=audit,
        training=training,
        words=wording,
    )
    write_whole(out / "report.html", page.encode())
