"""Results in plain sentences, for the terminal and the report alike."""

import math
import textwrap
from typing import Any

from pnpscale.band import Band, cases_needed
from pnpscale.band.certificate import epsilon_in_reach

NAMES = {
    "dice": "Dice",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "youden_j": "Youden's J",
    "undecided": "Undecided",
    "fpr": "not-P called P",
    "fnr": "P called not-P",
    "unfamiliar": "Unlike the training data",
    "ambiguous_undecided": "Ambiguous cases left undecided",
}


def figure(name: str, value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.3f}" if name in ("dice", "auc", "youden_j") else f"{value:.1%}"


def thresholds(band: Band) -> str:
    lower, upper = (f"{edge:.{_digits(edge)}f}" for edge in (band.lower, band.upper))
    return f"not-P below {lower}, P above {upper}, undecided between"


def guarantee(band: Band) -> str:
    if not band.certified:
        return "NOT certified: " + ("this is a fixed band." if band.rule == "fixed" else _shortfall(band))
    negatives, positives = ("all", "all") if band.rule == "joint" else ("not-P", "P")
    return (
        f"Certified with {100 * (1 - band.delta):g}% confidence, for cases like the calibration cases: "
        f"at most {100 * band.limits[0]:g}% of {negatives} cases are wrongly called P, "
        f"and at most {100 * band.limits[1]:g}% of {positives} cases are wrongly called not-P."
    )


def _shortfall(band: Band) -> str:
    needed = [cases_needed(limit, band.delta) for limit in band.limits]
    want, have = f"{needed[0]} not-P and {needed[1]} P", f"{band.negatives} and {band.positives}"
    if band.rule == "joint":
        want, have = f"both classes among {max(needed)}", str(band.negatives)
    reach = math.ceil(1000 * epsilon_in_reach(min(band.negatives, band.positives), band.delta)) / 1000
    advice = f" band.epsilon={reach:g} is within reach." if min(band.limits) < reach < 0.5 else ""
    return f"that takes {want} independent calibration cases, and there are {have}.{advice}"


def contradictions(metrics: dict[str, Any]) -> list[str]:
    return [
        f"These cases CONTRADICT the certificate: {NAMES[name]} is {figure(name, metrics[name])}, more than "
        "chance explains. They differ from the calibration cases; run calibrate on cases like them."
        for name in metrics.get("contradicted", ())
    ]


def metric_lines(metrics: dict[str, Any]) -> list[str]:
    first = ("dice",) if "dice" in metrics else ("auc", "accuracy")
    return [
        ", ".join(f"{NAMES[name]} {figure(name, metrics[name])}" for name in names)
        for names in (first, ("undecided", "fpr", "fnr"))
    ] + contradictions(metrics)


def start_lines(parts: dict[str, list[str]] | None) -> list[str]:
    titles = {"carried": "Carried over", "new": "New", "frozen": "Frozen"}
    shown = parts.items() if parts and (parts["carried"] or parts["frozen"]) else ()
    return [
        f"{titles[key]}: {', '.join(names) or 'nothing'}." for key, names in shown if names or key == "new"
    ]


def pretraining_lines(summary: dict[str, Any]) -> list[str]:
    before, after = summary["untrained"], summary["val"]
    lines = [f"The features COLLAPSED, so training stopped at step {summary['steps']:,}."] * summary[
        "collapsed"
    ]
    lines.append(f"The model is that of step {summary['best_step']:,}.")
    if after["probe_auc"] is not None:
        lines.append(
            f"A linear probe has a validation AUC of {after['probe_auc']:.3f}, "
            f"against {before['probe_auc']:.3f} untrained."
        )
    return [
        *lines,
        f"The effective rank went from {before['effective_rank']:.0f} to {after['effective_rank']:.0f}.",
    ]


def labelled(parts: dict[str, list[str]]) -> str:
    lines = []
    for label, texts in parts.items():
        wrapped = (textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False) for text in texts)
        rows = [row for text in wrapped for row in text]
        lines += [f"{'' if number else label:<8}{row}" for number, row in enumerate(rows)]
    return "\n".join(lines)


def _digits(edge: float) -> int:
    """Enough decimals to tell a threshold from 0 and from 1."""
    return max(3, 2 - math.floor(math.log10(max(min(edge, 1 - edge), 1e-15))))
