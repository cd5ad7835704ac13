"""The figures of a study."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from pnpscale.render.figures import FAINT, INK, NOT_P, Columns, P

AXES = {"parameters": "parameters", "train_flops": "training FLOPs"}
MARKS = {"fixed": "s", "grown": "^", "baseline": "o", "tuned": "x", "longer": "D"}


def effects(result: dict[str, Any], axes: Axes, table: Columns) -> None:
    for row, (lever, value, low, high) in enumerate(zip(*table.values(), strict=True)):
        colour = P if lever in result["limits"] else INK
        axes.errorbar(value, row, xerr=[[value - low], [high - value]], fmt="o", color=colour, capsize=4)
    axes.axvline(0, color=FAINT)
    axes.axvline(result["smallest_effect"], color=NOT_P, linestyle="--", label="smallest effect of interest")
    axes.set_yticks(range(len(table["lever"])), table["lever"])
    axes.set(
        xlabel=f"fall in the {result['error']} on held-out cases", ylim=(len(table["lever"]) - 0.5, -0.6)
    )
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1))


def error_against(size: str, error: str, law: Columns | None, axes: Axes, table: Columns) -> None:
    kinds = np.array([arm.rstrip("0123456789") for arm in table["arm"]])
    for kind, mark in MARKS.items():
        own = (np.array(table[name])[kinds == kind] for name in (size, "val_error"))
        axes.plot(*own, mark, markersize=5, alpha=0.7, label=kind)
    if law:
        axes.plot(law["size"], law["error"], color=INK, linewidth=1)
        axes.fill_between(law["size"], law["low"], law["high"], color=FAINT, alpha=0.3, linewidth=0)
    _log_axes(axes, size, error)
    axes.legend(ncols=5, loc="lower left", bbox_to_anchor=(0, 1), columnspacing=0.6, handletextpad=0)


def frontier(error: str, axes: Axes, table: Columns) -> None:
    points = sorted(zip(table["train_flops"], table["val_error"], table["arm"], table["trial"], strict=True))
    axes.plot(table["train_flops"], table["val_error"], "o", color=FAINT)
    best = [point[:2] for point in points if point[2] == "frontier"]
    axes.step(*zip(*best, strict=True), "o-", where="post", color=P)
    for flops, value, _, name in points:
        axes.annotate(name.partition("-")[0], (flops, value), (4, 4), textcoords="offset points", fontsize=8)
    _log_axes(axes, "train_flops", error)


def histories(axes: Axes, table: Columns) -> None:
    arms = list(dict.fromkeys(table["arm"]))
    columns = {name: np.array(values) for name, values in table.items()}
    for arm, trial in dict.fromkeys(zip(table["arm"], table["trial"], strict=True)):
        own, label = (columns["trial"] == trial) & (columns["arm"] == arm), arm
        if label in axes.get_legend_handles_labels()[1]:
            label = ""
        axes.step(
            columns["step"][own],
            columns["parameters"][own],
            color=f"C{arms.index(arm)}",
            alpha=0.7,
            label=label,
        )
    axes.set(xlabel="step", ylabel="parameters", ylim=(0, None))
    axes.legend(ncols=6, loc="lower left", bbox_to_anchor=(0, 1))


def _log_axes(axes: Axes, size: str, error: str) -> None:
    axes.set(xscale="log", xlabel=AXES[size], ylabel=f"{error} on validation")
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=EngFormatter(),
        minor_formatter=NullFormatter(),
    )
