"""The `evaluate` command: a saved model's figures and report on packed cases."""

from dataclasses import asdict, dataclass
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
from pnpscale.evaluation.breakdown import by_subgroup, paired_test, per_patient
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.lesions import lesion_metrics
from pnpscale.evaluation.questions import MEANS, band_lines, figure_lines, page_folder
from pnpscale.evaluation.report import write_overview, write_report
from pnpscale.evaluation.wording import breakdown_lines, guarantee, left_out_text, metric_lines, thresholds
from pnpscale.render.text import labelled
from pnpscale.system.devices import full_precision
from pnpscale.system.errors import UserError
from pnpscale.system.outputs import replacing
from pnpscale.system.storage import locate, write_csv, write_json
from pnpscale.system.workers import Workers
from pnpscale.tasks.scores import Judged, Sums, mean_metrics

EVALUATION_FILES = ("metrics.json", "cases.csv", "report.html", "report")


@dataclass(frozen=True)
class Tried:
    """A model on the cases that neither it nor its rival has met. The lists are by question."""

    dataset: Dataset
    cases: list[HeldOut]
    sums: list[Sums]
    judged: list[Judged]
    left_out: dict[str, int]


def evaluate(config: EvaluateConfig, workers: Workers | None = None) -> None:
    locations, out = list(filter(None, [config.model, config.against])), locate(config.out)
    models = {path: Predictor(path, "cpu" if workers else config.device) for path in locations}
    bundle, bands = models[config.model].bundle, models[config.model].bands
    if len({model.task.name for model in models.values()}) > 1:
        raise UserError(
            "One of the two models classifies and the other segments, so they cannot be compared."
        )
    columns = Dataset.open(config.data.path).cells(config.by) if config.by else {}
    metrics = {}
    rows = list[Any]()
    with (
        replacing(out, EVALUATION_FILES, [*locations, config.data.path], workers) as folder,
        torch.no_grad(),
        full_precision(),
    ):
        own, *rivals = (_tried(path, models, config, workers) for path in locations)
        audit = audit_of(bundle, own.dataset)
        left_out = left_out_text(own.left_out)
        numbers = own.cases[0].numbers()
        cells = {name: [column[at] for at in numbers] for name, column in columns.items()}
        for at, name in enumerate(bands or [""]):
            cases, judged, safeguards = own.cases[at], own.judged[at], bundle.each_question[at]
            figures = metrics[name] = metrics_of(cases, judged, safeguards.band) | {
                "band": asdict(safeguards.band),
                "by": by_subgroup(bundle.task, judged, cells),
                "per_patient": per_patient(bundle.task, judged),
                "against": paired_test(bundle.task, judged, rivals[0].judged[at]) if rivals else None,
            }
            if "lesions" in own.sums[at].rows:
                unit = "mm" if own.dataset.preprocessing.volume else "px"
                figures["lesions"] = lesion_metrics(own.sums[at].table("lesions"), cases.groups, unit)
            if judged.tally.sizes.any():
                positive = [name] if name else own.dataset.positive
                assessment = assess(cases, judged, figures, bundle.model, safeguards, positive, audit)
                write_report(page_folder(folder, name), assessment | {"left_out": left_out})
            table = _columns(cases, judged, safeguards.band) | (
                {"question": [name] * len(cases)} if name else {}
            )
            rows += zip(*table.values(), strict=True)
        write_csv(folder / "cases.csv", table, rows)
        overall = (
            mean_metrics(list(metrics.values()), MEANS) | {"questions": metrics} if bands else metrics[""]
        )
        write_json(folder / "metrics.json", overall | {"audit": audit, "left_out": own.left_out})
        if bands:
            write_overview(folder, bands, metrics, audit)
    parts = {
        "Band": band_lines(bands) if bands else [thresholds(safeguards.band), guarantee(safeguards.band)],
        "Cases": [*(figure_lines(metrics) if bands else metric_lines(overall)), left_out],
        "More": [
            f"{name}. {line}" if name else line for name in metrics for line in breakdown_lines(metrics[name])
        ],
        "Audit": audit,
        "Report": [str(out / "report.html")],
    }
    print(labelled(parts))


def _tried(
    location: str, models: dict[str, Predictor], config: EvaluateConfig, workers: Workers | None
) -> Tried:
    bundle = models[location].bundle
    also = [each for path in models if path != location for each in models[path].bundle.known]
    data = SavedData(for_workers(config.data.path), Dataset.open(config.data.path).fingerprint)
    keys_of = partial(spread_keys, data, workers) if workers else stored_keys
    dataset, everything, left_out = unseen_cases(bundle, config, ALL_USES, keys_of, also)
    everything.sparing = bool(workers)
    pairs = list(zip(cases := everything.by_question(), bundle.each_question, strict=True))
    if workers:
        sums = spread_sums(
            models[location], SavedModel.at(location, workers.device), data, workers, everything
        )
    else:
        sums = [own.judging_sums(bundle.model, safeguards, lesions=True) for own, safeguards in pairs]
    judged = [own.judged(each, safeguards) for (own, safeguards), each in zip(pairs, sums, strict=True)]
    for each in judged:
        check_direction(bundle, dataset, each.scores)
    return Tried(dataset, cases, sums, judged, left_out)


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
