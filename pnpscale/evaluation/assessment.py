"""All that a report says about a model on some cases, as plain JSON."""

import dataclasses
from typing import Any

import numpy as np

from pnpscale import ranks
from pnpscale.band import Band
from pnpscale.band.metrics import auc, auc_estimate, contradicted, decision_estimates, share
from pnpscale.data.dataset import Label, Preprocessing
from pnpscale.data.items import LABEL_NAMES
from pnpscale.evaluation import curves
from pnpscale.evaluation.geometry import feature_map, overlaps
from pnpscale.evaluation.held_out import Change, HeldOut, Judged
from pnpscale.evaluation.shifts import image_shifts, modality_shifts
from pnpscale.model.bundle import Safeguards
from pnpscale.model.operator import Operator
from pnpscale.report.pictures import case_picture
from pnpscale.report.words import shift_text

EXAMPLES = 8  # of each kind
SHIFTED_CASES = {"classify": 256, "segment": 48}
MODALITY_CASES, SHOWN_CHARACTERS = 1024, 240


def metrics_of(judged: Judged, band: Band, preprocessing: Preprocessing) -> dict[str, Any]:
    """`band` is the plain one."""
    tally, everything = judged.tally, np.ones(len(judged.probabilities))
    estimates, plain = decision_estimates(tally), decision_estimates(judged.plain)
    estimates["unfamiliar"] = share(judged.unfamiliar, everything, tally.groups)
    if "dice" in judged.scores.metrics:
        estimates["dice"] = share(tally.dice, everything, tally.groups)
    else:
        estimates["auc"] = auc_estimate(judged.probabilities, tally)
    return {
        **judged.scores.metrics,
        "auc": auc(*judged.scores.cases),
        **{name: estimate and estimate.value for name, estimate in estimates.items()},
        "intervals": {name: estimate[1:] for name, estimate in estimates.items() if estimate},
        "certified": judged.band.certified,
        "shift": shift_text(judged.shift, preprocessing),
        "plain_band": {name: (plain[name] or [None])[0] for name in ("undecided", "fpr", "fnr")},
        "contradicted": contradicted(band, judged.plain),
        "cases": len(everything),
        "groups": len(np.unique(tally.groups)),
    }


def assess(
    cases: HeldOut,
    judged: Judged,
    model: Operator,
    safeguards: Safeguards,
    positive: list[str],
    audit: list[str],
) -> dict[str, Any]:
    band, preprocessing = safeguards.band, cases.preprocessing
    # These tables are to show what a change does to the model, which the test of a shift would hide.
    unguarded = dataclasses.replace(safeguards, reference=None)

    def under(changes: dict[str, Change | None], samples: np.ndarray) -> dict[str, Any]:
        return {
            name: metrics_of(cases.judge(model, unguarded, samples, change), band, preprocessing)
            for name, change in changes.items()
        }

    classes = judged.scores.cases
    return {
        "task": cases.task,
        "positive": positive,
        "splits": cases.splits,
        "band": dataclasses.asdict(band),
        "audit": audit,
        "metrics": metrics_of(judged, band, preprocessing),
        "tables": {
            "scores": curves.histogram(classes, band),
            "roc": curves.roc(classes),
            "reliability": curves.reliability(classes),
            "risk_coverage": curves.risk_coverage(classes),
        },
        "shifted": under(image_shifts(cases.preprocessing), cases.spaced(SHIFTED_CASES[cases.task])),
        "modalities": under(modality_shifts(cases.preprocessing), cases.spaced(MODALITY_CASES)),
        "overlaps": overlaps(cases, model) if len(cases.preprocessing.modalities) > 1 else [],
        "features": feature_map(cases, model, judged.decisions) if cases.task == "classify" else None,
        "examples": _examples(cases, judged, model),
    }


def _examples(cases: HeldOut, judged: Judged, model: Operator) -> dict[str, list[dict[str, Any]]]:
    tally, probabilities, band = judged.tally, judged.probabilities, judged.band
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
    # Evenly from the best to the worst, without either end.
    by_error = np.argsort(judged.errors(cases.task), kind="stable")[
        : np.count_nonzero(cases.labels != Label.IGNORE)
    ]
    chosen["typical"] = [
        int(part[len(part) // 2]) for part in np.array_split(by_error, EXAMPLES) if len(part)
    ]
    shown = cases.inspect(
        model, np.unique(np.array([each for kind in chosen.values() for each in kind], int))
    )
    if ranks.rank():  # only the first writes the report, and the names are slow to read
        return {}
    sources = cases.sources()

    def example(number: int) -> dict[str, Any]:
        case, rows, unfamiliar = shown[number], cases.preprocessing.rows, judged.unfamiliar[number]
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
