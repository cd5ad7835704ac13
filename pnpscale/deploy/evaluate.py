"""The `evaluate` command: a saved model's figures and report on packed cases."""

from typing import Any

import torch
from upath import UPath

from pnpscale.band import Band
from pnpscale.config.deploy import EvaluateConfig
from pnpscale.deploy.bundle import load_bundle
from pnpscale.deploy.known_cases import ALL_USES
from pnpscale.deploy.packed_cases import audit_of, check_direction, unseen_cases
from pnpscale.deploy.predictor import is_certified, reason
from pnpscale.evaluation.assessment import assess
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.report import write_report
from pnpscale.evaluation.wording import guarantee, left_out_text, metric_lines, thresholds
from pnpscale.render.text import labelled
from pnpscale.system.devices import full_precision
from pnpscale.system.outputs import replacing
from pnpscale.system.storage import locate, write_csv, write_json
from pnpscale.tasks.scores import Judged

EVALUATION_FILES = ("metrics.json", "cases.csv", "report.html", "report")


def evaluate(config: EvaluateConfig) -> None:

    bundle, out = load_bundle(locate(config.model), config.device), locate(config.out)
    band = bundle.safeguards.band
    with replacing(out, EVALUATION_FILES, [config.model, config.data.path]) as folder:
        dataset, cases, left_out = unseen_cases(bundle, config, ALL_USES)
        audit = audit_of(bundle, dataset)
        with torch.no_grad(), full_precision():
            judged = cases.judge(bundle.model, bundle.safeguards)
            check_direction(bundle, dataset, judged.scores)
            assessment = assess(cases, judged, bundle.model, bundle.safeguards, dataset.positive, audit)
        notes = {"band": assessment["band"], "audit": audit, "left_out": left_out}
        write_json(folder / "metrics.json", assessment["metrics"] | notes)
        _write_cases(folder / "cases.csv", cases, judged, band)
        write_report(folder, assessment | {"left_out": left_out_text(left_out)})
    parts = {
        "Band": [thresholds(band), guarantee(band)],
        "Cases": [*metric_lines(assessment["metrics"]), left_out_text(left_out)],
        "Audit": audit,
        "Report": [str(out / "report.html")],
    }
    print(labelled(parts))


def _write_cases(path: UPath, cases: HeldOut, judged: Judged, band: Band) -> None:
    unfamiliar, decisions = judged.unfamiliar.tolist(), judged.decisions.tolist()
    table: dict[str, list[Any]] = {
        "source": cases.sources(),
        "label": cases.labels.tolist(),
        "probability": judged.probabilities.tolist(),
        "decision": decisions,
        "reason": list(map(reason, decisions, band.choose(judged.probabilities), unfamiliar)),
    } | cases.answering.columns(judged)
    table["certified"] = [str(is_certified(judged.band, len(cases), odd)).lower() for odd in unfamiliar]
    write_csv(path, table, zip(*table.values(), strict=True))
