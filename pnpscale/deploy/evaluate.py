"""The `evaluate` command: a saved model's figures and report on packed cases."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from pnpscale.band import Band
from pnpscale.config.deploy import EvaluateConfig
from pnpscale.config.paths import for_workers
from pnpscale.data.dataset import Dataset
from pnpscale.data.identity import stored_keys
from pnpscale.deploy.known_cases import ALL_USES
from pnpscale.deploy.packed_cases import audit_of, check_direction, unseen_cases
from pnpscale.deploy.predictor import Predictor, is_certified, reason
from pnpscale.deploy.spread import SavedData, SavedModel, spread_keys, spread_sums
from pnpscale.evaluation.assessment import assess, metrics_of
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.questions import MEANS, band_lines, figure_lines, page_folder
from pnpscale.evaluation.report import write_overview, write_report
from pnpscale.evaluation.wording import guarantee, left_out_text, metric_lines, thresholds
from pnpscale.render.text import labelled
from pnpscale.system.devices import full_precision
from pnpscale.system.outputs import replacing
from pnpscale.system.storage import locate, write_csv, write_json
from pnpscale.system.workers import Workers
from pnpscale.tasks.scores import Judged, mean_metrics

EVALUATION_FILES = ("metrics.json", "cases.csv", "report.html", "report")


def evaluate(config: EvaluateConfig, workers: Workers | None = None) -> None:

    predictor, out = Predictor(config.model, "cpu" if workers else config.device), locate(config.out)
    bundle = predictor.bundle
    names, each = bundle.description.questions, bundle.each_question
    bands, metrics, rows = dict(zip(names, (own.band for own in each), strict=False)), {}, list[Any]()
    with replacing(out, EVALUATION_FILES, [config.model, config.data.path], workers) as folder:
        data = SavedData(for_workers(config.data.path), Dataset.open(config.data.path).fingerprint)
        keys_of = partial(spread_keys, data, workers) if workers else stored_keys
        dataset, everything, left_out = unseen_cases(bundle, config, ALL_USES, keys_of)
        everything.sparing, sums = bool(workers), []
        if workers:
            sums = spread_sums(
                predictor, SavedModel.at(config.model, workers.device), data, workers, everything
            )
        audit = audit_of(bundle, dataset)
        for name, cases, safeguards in zip(names or [""], everything.by_question(), each, strict=True):
            with torch.no_grad(), full_precision():
                judged = (
                    cases.judged(sums.pop(0), safeguards) if sums else cases.judge(bundle.model, safeguards)
                )
                check_direction(bundle, dataset, judged.scores)
                figures = metrics_of(cases, judged, safeguards.band)
                metrics[name] = figures | {"band": asdict(safeguards.band)}
                if judged.tally.sizes.any():
                    assessment = assess(
                        cases,
                        judged,
                        figures,
                        bundle.model,
                        safeguards,
                        [name] if name else dataset.positive,
                        audit,
                    )
                    write_report(
                        page_folder(folder, name), assessment | {"left_out": left_out_text(left_out)}
                    )
            table = _columns(cases, judged, safeguards.band) | (
                {"question": [name] * len(cases)} if name else {}
            )
            rows += zip(*table.values(), strict=True)
        write_csv(folder / "cases.csv", table, rows)
        overall = (
            mean_metrics(list(metrics.values()), MEANS) | {"questions": metrics} if names else metrics[""]
        )
        write_json(folder / "metrics.json", overall | {"audit": audit, "left_out": left_out})
        if names:
            write_overview(folder, bands, metrics, audit)
    parts = {
        "Band": band_lines(bands) if names else [thresholds(each[0].band), guarantee(each[0].band)],
        "Cases": [*(figure_lines(metrics) if names else metric_lines(overall)), left_out_text(left_out)],
        "Audit": audit,
        "Report": [str(out / "report.html")],
    }
    print(labelled(parts))


def _columns(cases: HeldOut, judged: Judged, band: Band) -> dict[str, list[Any]]:
    unfamiliar, decisions = judged.unfamiliar.tolist(), judged.decisions.tolist()
    table: dict[str, list[Any]] = {
        "source": cases.sources(),
        "label": cases.labels.tolist(),
        "probability": judged.probabilities.tolist(),
        "decision": decisions,
        "reason": list(map(reason, decisions, band.choose(judged.probabilities), unfamiliar)),
    } | cases.answering.columns(judged)
    return table | {
        "certified": [str(is_certified(judged.band, len(cases), odd)).lower() for odd in unfamiliar]
    }
