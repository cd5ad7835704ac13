"""Figures from tables of columns."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import logit

from pnpscale.band import Band
from pnpscale.render.figures import FAINT, INK, NOT_P, UNDECIDED, Columns, P


def scores(band: Band, axes: Axes, table: Columns) -> None:
    edges = logit([*table["from"], table["to"][-1]])
    for column, name, colour in (("not_p", "not-P", NOT_P), ("p", "P", P)):
        axes.stairs(table[column], edges, fill=True, alpha=0.55, color=colour, label=f"truly {name}")
    lower, upper = logit([band.lower, band.upper]).clip(edges[0], edges[-1])
    axes.axvspan(lower, upper, facecolor=(*UNDECIDED, 0.3), edgecolor=UNDECIDED, zorder=0, label="undecided")
    ticks = np.array([1e-6, 1e-4, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.999999])
    axes.set_xticks(logit(ticks), [np.format_float_positional(tick) for tick in ticks])
    axes.set(xlim=edges[[0, -1]], xlabel="probability of P", ylabel="share of the class")
    _legend_above(axes)


def roc(axes: Axes, table: Columns) -> None:
    axes.plot([0, 1], [0, 1], ":", color=FAINT)
    axes.plot(table["false_positive_rate"], table["true_positive_rate"], color=INK)
    axes.set(title="ROC", xlabel="1 − specificity", ylabel="sensitivity")


def reliability(axes: Axes, table: Columns) -> None:
    axes.plot([0, 1], [0, 1], ":", color=FAINT)
    axes.plot(table["mean_probability"], table["share_p"], "o-", color=INK, markersize=4)
    axes.set(title="Reliability", xlabel="stated probability", ylabel="share that is P")


def risk_coverage(axes: Axes, table: Columns) -> None:
    axes.plot(table["coverage"], table["risk"], color=INK)
    axes.set(title="Risk and coverage", xlabel="share answered, surest first", ylabel="error at 0.5")


def loss(axes: Axes, table: Columns) -> None:
    steps, val = np.array(table["step"]), np.array(table["val_loss"], float)
    axes.plot(steps, table["loss"], color=FAINT, linewidth=0.8, label="training")
    axes.plot(
        steps[np.isfinite(val)], val[np.isfinite(val)], "o-", color=INK, markersize=3, label="validation"
    )
    for action, colour, width in (("grown", NOT_P, 2.0), ("pruned", P, 1.0)):
        if len(marked := steps[np.array(table[action]) > 0]):
            across = axes.get_xaxis_transform()
            axes.vlines(
                marked, 0, 1, colour, "--", linewidth=width, transform=across, label=f"groups {action}"
            )
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    _legend_above(axes)


def growth(last_step: int, axes: Axes, table: Columns) -> None:
    layers, edges = [name for name in table if name != "step"], np.array([*table["step"], last_step])
    counts = np.array([table[name] for name in layers])
    axes.pcolormesh(
        edges, np.arange(len(layers) + 1), counts, cmap="Blues", vmin=0, vmax=2 * int(counts.max())
    )
    for row, column in np.argwhere(np.diff(counts, prepend=-1)):
        place = edges[column], row + 0.55
        axes.annotate(
            str(counts[row, column]), place, (3, 0), textcoords="offset points", va="center", fontsize=8
        )
    axes.set_yticks(np.arange(len(layers)) + 0.5, layers)
    axes.set(xlabel="step", ylim=(len(layers), 0))


def cost(axes: Axes, table: Columns) -> None:
    axes.plot(np.array(table["flops"]) / 1e6, table["error"], "o", color=INK)
    axes.set(xlabel="MFLOP per case", ylabel="validation error", xlim=(0, None))
    axes.set_ylim(0, 1.2 * max(table["error"]) or 1)


def monitor(title: str, untrained: float | None, best_step: int, axes: Axes, table: Columns) -> None:
    axes.plot(table["step"], table["value"], "o-", color=INK, markersize=3)
    axes.axvline(best_step, linestyle="--", color=NOT_P, linewidth=1)
    if untrained is not None:
        axes.axhline(untrained, linestyle=":", color=FAINT)
    axes.set(title=title, xlabel="step", xlim=(0, None))


def feature_map(axes: Axes, table: Columns) -> None:
    x, y, kinds = (np.array(table[name]) for name in ("x", "y", "kind"))
    colours = {"unlabelled": FAINT, "not-P": NOT_P, "P": P, "undecided": UNDECIDED, "ambiguous": UNDECIDED}
    for kind, colour in colours.items():
        if (chosen := kinds == kind).any():
            axes.scatter(x[chosen], y[chosen], 14, color=colour, alpha=0.75, linewidths=0, label=kind)
    axes.set(xticks=[], yticks=[], xlabel="first component", ylabel="second component")
    _legend_above(axes)


def _legend_above(axes: Axes) -> None:
    axes.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
