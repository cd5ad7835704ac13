"""All that a report says about a model on some cases, as plain JSON."""

import dataclasses
from typing import Any

import numpy as np

from pnpscale import ranks
from pnpscale.band import Band
from pnpscale.band.metrics import auc, auc_estimate, contradicted, decision_estimates, share
from pnpscale.data.dataset import Label
from pnpscale.data.items import LABEL_NAMES
from pnpscale.evaluation import curves
from pnpscale.evaluation.geometry import feature_map, overlaps
from pnpscale.evaluation.held_out import HeldOut, Judged, Shift
from pnpscale.evaluation.shifts import image_shifts, modality_shifts
from pnpscale.model.familiarity import Familiarity
from pnpscale.model.operator import Operator
from pnpscale.report.pictures import case_picture

EXAMPLES = 8  # of each kind
SHIFTED_CASES = {"classify": 256, "segment": 48}
MODALITY_CASES, SHOWN_CHARACTERS = 1024, 240


def metrics_of(judged: Judged, band: Band) -> dict[str, Any]:
    tally, everything = judged.tally, np.ones(len(judged.probabilities))
    estimates = decision_estimates(tally)
    estimates["unfamiliar"] = share(judged.strangeness > 1, everything, tally.groups)
    if "dice" in judged.scores.metrics:
        estimates["dice"] = share(tally.dice, everything, tally.groups)
    else:
        estimates["auc"] = auc_estimate(judged.probabilities, tally)
    return {
        **judged.scores.metrics,
        "auc": auc(*judged.scores.cases),
        **{name: estimate and estimate.value for name, estimate in estimates.items()},
        "intervals": {name: estimate[1:] for name, estimate in estimates.items() if estimate},
        "contradicted": contradicted(band, tally),
        "cases": len(everything),
        "groups": len(np.unique(tally.groups)),
    }


def assess(
    cases: HeldOut,
    judged: Judged,
    model: Operator,
    band: Band,
    familiarity: Familiarity | None,
    positive: list[str],
) -> dict[str, Any]:

    def under(shifts: dict[str, Shift | None], samples: np.ndarray) -> dict[str, Any]:
        return {
            name: metrics_of(cases.judge(model, band, familiarity, samples, shift), band)
            for name, shift in shifts.items()
        }

    classes = judged.scores.cases
    return {
        "task": cases.task,
        "positive": positive,
        "splits": cases.splits,
        "band": dataclasses.asdict(band),
        "metrics": metrics_of(judged, band),
        "tables": {
            "scores": curves.histogram(classes, band),
            "roc": curves.roc(classes),
            "reliability": curves.reliability(classes),
            "risk_coverage": curves.risk_coverage(classes),
        },
        "shifted": under(image_shifts(cases.preprocessing), cases.spaced(SHIFTED_CASES[cases.task])),
        "modalities": under(modality_shifts(cases.preprocessing), cases.spaced(MODALITY_CASES)),
        "overlaps": overlaps(cases, model) if len(cases.preprocessing.modalities) > 1 else [],
        "features": feature_map(cases, model, judged.decisions(band)) if cases.task == "classify" else None,
        "examples": _examples(cases, judged, model, band),
    }


def _examples(cases: HeldOut, judged: Judged, model: Operator, band: Band) -> dict[str, list[dict[str, Any]]]:
    tally, probabilities = judged.tally, judged.probabilities
    undecided = tally.zones[:, :, 1].sum(1)
    if cases.task == "segment":
        ranked = {"errors": 1 - tally.dice, "undecided": undecided}
    else:
        from_truth = np.abs(probabilities - (cases.labels == Label.P))
        from_middle = np.abs(probabilities - (band.lower + band.upper) / 2)
        ranked = {"errors": tally.errors.sum(1) * from_truth, "undecided": undecided * (2 - from_middle)}
    chosen = {
        kind: [
            number
            for number in np.argsort(-weights, kind="stable")[:EXAMPLES].tolist()
            if weights[number] > 0
        ]
        for kind, weights in ranked.items()
    }
    shown = cases.inspect(model, np.unique(np.array([*chosen["errors"], *chosen["undecided"]], int)))
    if ranks.rank():  # only the first writes the report, and the names are slow to read
        return {}
    sources = cases.sources()

    def example(number: int) -> dict[str, Any]:
        case, rows, unfamiliar = shown[number], cases.preprocessing.rows, judged.strangeness[number] > 1
        if cases.task == "segment":
            caption = f"Dice {tally.dice[number]:.2f}"
            decisions = np.where(unfamiliar, 1, band.choose(case["probabilities"], (0, 1, 2)))
            picture = case_picture(case["images"], case["labels"], decisions)
        else:
            caption = f"is {LABEL_NAMES[Label(int(case['labels']))]}, scored {probabilities[number]:.3f}"
            picture = case_picture(case["images"]) if case.get("pictured", not rows) else ""
        text = rows.describe(case["symbols"], case["values"]) if rows else ""
        return {
            "source": sources[number],
            "caption": caption + ", unfamiliar" * int(unfamiliar),
            "picture": picture,
            "text": text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS),
        }

    return {kind: list(map(example, numbers)) for kind, numbers in chosen.items()}
