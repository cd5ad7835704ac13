"""All that a report says about a model on some cases, as plain JSON."""

import dataclasses
from typing import Any

import numpy as np

from pnpscale.band import Band
from pnpscale.band.metrics import auc, contradicted, decision_estimates, proportion
from pnpscale.decode.labels import Label
from pnpscale.evaluation import curves
from pnpscale.evaluation.breakdown import as_json
from pnpscale.evaluation.geometry import feature_map, overlaps
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.wording import shift_text
from pnpscale.inputs.base import Change
from pnpscale.model.operator import Operator
from pnpscale.model.safeguards import Safeguards
from pnpscale.system import ranks
from pnpscale.tasks.scores import Judged

EXAMPLES = 8  # of each kind
MAPPED_ERRORS = 4  # since a map takes 17 passes
MODALITY_CASES = 1024


def metrics_of(cases: HeldOut, judged: Judged, band: Band) -> dict[str, Any]:
    """`band` is the plain one."""
    tally, everything = judged.tally, np.ones(len(judged.probabilities))
    estimates, plain = decision_estimates(tally), decision_estimates(judged.plain)
    estimates["unfamiliar"] = proportion(judged.unfamiliar, everything, tally.groups)
    estimates |= cases.answering.headline(judged.probabilities, tally)
    return {
        **judged.scores.metrics,
        "auc": auc(*judged.scores.cases),
        **as_json(estimates, tally),
        "certified": judged.band.certified,
        "shift": shift_text(judged.shift, cases.inputs),
        "plain_band": {name: (plain[name] or [None])[0] for name in ("undecided", "fpr", "fnr")},
        "contradicted": contradicted(band, judged.plain),
    }


def assess(
    cases: HeldOut,
    judged: Judged,
    metrics: dict[str, Any],
    model: Operator,
    safeguards: Safeguards,
    positive: list[str],
    audit: list[str],
) -> dict[str, Any]:
    band, task, inputs = safeguards.band, cases.answering, cases.inputs
    # These tables are to show what a change does to the model, which the test of a shift would hide.
    unguarded = dataclasses.replace(safeguards, reference=None)

    def under(changes: dict[str, Change | None], samples: np.ndarray) -> dict[str, Any]:
        return {
            name: metrics_of(cases, cases.judge(model, unguarded, samples, change), band)
            for name, change in changes.items()
        }

    classes = judged.scores.cases
    return {
        "task": task.name,
        "positive": positive,
        "splits": cases.splits,
        "band": dataclasses.asdict(band),
        "audit": audit,
        "metrics": metrics,
        "tables": {
            "scores": curves.histogram(classes, band),
            "roc": curves.roc(classes),
            "reliability": curves.reliability(classes),
            "risk_coverage": curves.risk_coverage(classes),
        },
        "shifted": under(
            inputs.changes, cases.spaced(min(task.changed_cases, *(each.most_changed for each in inputs)))
        ),
        "modalities": under(inputs.omissions, cases.spaced(MODALITY_CASES)),
        "overlaps": overlaps(cases, model) if len(inputs.modalities) > 1 else [],
        "features": None if task.pixels else feature_map(cases, model, judged.decisions),
        "examples": _examples(cases, judged, model),
    }


def _examples(cases: HeldOut, judged: Judged, model: Operator) -> dict[str, list[dict[str, Any]]]:
    task = cases.answering
    chosen = {
        kind: [
            number
            for number in np.argsort(-weights, kind="stable")[:EXAMPLES].tolist()
            if weights[number] > 0
        ]
        for kind, weights in task.worst(judged, cases.labels).items()
    }
    # Evenly from the best to the worst, without either end.
    by_error = np.argsort(task.errors(judged), kind="stable")[
        : np.count_nonzero(cases.labels != Label.IGNORE)
    ]
    chosen["typical"] = [
        int(part[len(part) // 2]) for part in np.array_split(by_error, EXAMPLES) if len(part)
    ]
    mapped = {*chosen["errors"][:MAPPED_ERRORS], *chosen["typical"]}
    others = {number for kind in chosen.values() for number in kind} - mapped
    shown = cases.inspect(model, np.array(sorted(mapped), int), with_maps=True)
    shown |= cases.inspect(model, np.array(sorted(others), int), with_maps=False)
    if ranks.rank():  # only the first writes the report, and the names are slow to read
        return {}
    sources = cases.sources()

    def example(number: int) -> dict[str, Any]:
        caption, marks = task.example(judged, number, shown[number])
        own = {
            "source": sources[number],
            "caption": caption + ", unfamiliar" * int(judged.unfamiliar[number]),
            "picture": "",
            "text": "",
        }
        return own | {
            key: value for each in cases.inputs for key, value in each.shown(shown[number] | marks).items()
        }

    return {kind: list(map(example, numbers)) for kind, numbers in chosen.items()}
