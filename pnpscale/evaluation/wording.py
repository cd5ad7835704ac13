"""Results in plain sentences, for the terminal and the report alike."""

import math
from collections.abc import Iterable
from typing import Any

from pnpscale.band import Band, cases_needed
from pnpscale.band.certificate import epsilon_in_reach
from pnpscale.band.shift import Shift
from pnpscale.inputs.combined import Inputs

NAMES = {
    "dice": "Dice",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "youden_j": "Youden's J",
    "undecided": "Undecided",
    "fpr": "not-P called P",
    "fnr": "P called not-P",
    "unfamiliar": "Unlike the training data",
    "ambiguous_undecided": "Ambiguous cases left undecided",
}
UNITS = {
    "cases": "",
    "patients": ", on average over patients. Each patient, or set of duplicates, counts once",
    "pixels": ", on average over images. Each patient counts once",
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
    how = f"Cross-certified over {band.folds} folds, with approximately" if band.folds else "Certified with"
    noun = "pixels" if band.unit == "pixels" else "cases"
    return (
        f"{how} {100 * (1 - band.delta):g}% confidence, for cases like the calibration cases: "
        f"at most {100 * band.limits[0]:g}% of {negatives} {noun} are wrongly called P, "
        f"and at most {100 * band.limits[1]:g}% of {positives} {noun} are wrongly called not-P"
        f"{UNITS[band.unit]}."
    )


def shift_text(shift: Shift | None, inputs: Inputs) -> str:
    if not shift:
        return ""
    answered = "nothing is answered" if shift.gross else "only the safest cases are answered"
    return (
        "NOT certified: these cases differ from the calibration cases in "
        f"{inputs.view_name(shift.view)}. No mix of P and not-P explains {shift.gap:.0%} of them, so "
        f"{answered}. Check that they were exported as the training data was. If so, pack some labelled "
        "ones and run calibrate."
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
        f"These cases CONTRADICT the certificate: by the plain band, {NAMES[name]} is "
        f"{figure(name, metrics.get('plain_band', metrics)[name])}, more than chance explains. "
        "They differ from the calibration cases; run calibrate on cases like them."
        for name in metrics.get("contradicted", ())
    ]


def metric_lines(metrics: dict[str, Any]) -> list[str]:
    first = ("dice",) if "dice" in metrics else ("auc", "accuracy")
    return [_figures(metrics, first), _figures(metrics, ("undecided", "fpr", "fnr")), *cautions(metrics)]


def cautions(metrics: dict[str, Any]) -> list[str]:
    if not metrics.get("shift"):
        return contradictions(metrics)
    plain = f"The plain band would give: {_figures(metrics['plain_band'], metrics['plain_band'])}."
    return [metrics["shift"], plain, *contradictions(metrics)]


def breakdown_lines(metrics: dict[str, Any]) -> list[str]:
    names = "dice" if "dice" in metrics else "auc", "sensitivity", "specificity", "undecided"
    parts = {f"{column} {name}": own for column, each in metrics["by"].items() for name, own in each.items()}
    parts |= {"Per patient": metrics["per_patient"]} if metrics["per_patient"] else {}
    lines = [f"{name} ({own['cases']:,}): {_figures(own, names)}" for name, own in parts.items()]
    return [*lines, *finding_lines(metrics)]


def finding_lines(metrics: dict[str, Any]) -> list[str]:
    lines = []
    if (own := metrics.get("lesions")) and own["count"]:
        lines.append(f"It finds {own['recall']:.1%} of {own['count']:,} lesions.")
    if own and own["hd95_cases"]:
        lines[-1] += (
            f" HD95 has a median of {own['hd95_median']:.1f} {own['unit']} and a mean of "
            f"{own['hd95_mean']:.1f}, over the {own['hd95_cases']:,} cases where both masks have P."
        )
    if own := metrics.get("against"):
        low, high = own["interval"]
        lines.append(
            f"{NAMES[own['measure']]} is {own['model']:.3f} against the other model's {own['other']:.3f}. "
            f"The difference is {own['difference']:+.3f} (95% interval {low:+.3f} to {high:+.3f}), "
            f"with p = {own['p']:.2g}."
        )
    return lines


def left_out_text(counts: dict[str, int]) -> str:
    listed = " and ".join(f"{count:,} {split}" for split, count in counts.items() if count)
    return listed and (
        f"Left out {listed} cases, which the model has met before. About 1% of new cases match by chance."
    )


def _figures(metrics: dict[str, Any], names: Iterable[str]) -> str:
    return ", ".join(f"{NAMES[name]} {figure(name, metrics[name])}" for name in names)


def start_lines(parts: dict[str, list[str]] | None) -> list[str]:
    titles = {"carried": "Carried over", "new": "New", "frozen": "Frozen"}
    shown = parts.items() if parts and (parts["carried"] or parts["frozen"]) else ()
    return [
        f"{titles[key]}: {', '.join(names) or 'nothing'}." for key, names in shown if names or key == "new"
    ]


def cut_text(encoder: dict[str, Any] | None) -> str:
    """Of a summary's `encoder`."""
    if not encoder or "tried" not in encoder:
        return ""
    if not encoder["is_cut"]:
        return "The encoder stays whole, since validation shows a loss at each smaller size."
    share = encoder["tried"][-1]["flops"] / encoder["tried"][0]["flops"]
    blocks = f"{len(encoder['groups']) // 2} of {encoder['blocks']} blocks"
    return f"The encoder is cut to {share:.0%} of its FLOPs, in {blocks}."


def pretraining_lines(summary: dict[str, Any]) -> list[str]:
    before, after = summary["untrained"], summary["val"]
    collapse = f"The features COLLAPSED, so training stopped at step {summary['steps']:,}."
    lines = [collapse] if summary["collapsed"] else []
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


def _digits(edge: float) -> int:
    """Enough decimals to tell a threshold from 0 and from 1."""
    return max(3, 2 - math.floor(math.log10(max(min(edge, 1 - edge), 1e-15))))
