"""After the last step: certify the band, score the test split once, and write the bundle and summary."""

import dataclasses
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from torch import Tensor

import pnpscale
from pnpscale.band.certificate import certify_classes
from pnpscale.data.folds import POOLED, fold_of_each
from pnpscale.deploy.bundle import save_bundle, weights_of
from pnpscale.deploy.description import Description
from pnpscale.deploy.known_cases import ALL_USES, remember
from pnpscale.engine.zero import Engine
from pnpscale.evaluation.assessment import assess, metrics_of
from pnpscale.evaluation.calibration import reference_from
from pnpscale.evaluation.curves import Series, price_of_limits
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.questions import MEANS, page_folder
from pnpscale.evaluation.wording import left_out_text
from pnpscale.model.encoder import EncoderPlan
from pnpscale.model.familiarity import CASES, Familiarity
from pnpscale.model.operator import Operator, parameter_shapes
from pnpscale.model.safeguards import Safeguards
from pnpscale.run.job import Job
from pnpscale.system import ranks
from pnpscale.system.devices import choose_dtype
from pnpscale.system.storage import write_json, write_whole
from pnpscale.tasks.scores import mean_metrics

Weights = Callable[[], list[dict[str, Tensor]]]  # of each member, on rank 0


@dataclass
class Totals:
    train_flops: int = 0
    train_seconds: float = 0.0
    planning_seconds: float = 0.0  # measuring utilities and trying prunes
    barrier_seconds: float = 0.0  # edits, checkpoints and rebuilds
    startup_seconds: float = 0.0
    skipped_steps: int = 0  # whose gradient was not finite


def held_out(job: Job, *splits: str, all_cases: bool = False) -> HeldOut:
    readers = {split: job.reader(split, all_cases=all_cases) for split in splits}
    value_bytes = choose_dtype(job.config.precision, ranks.device()).itemsize
    return HeldOut(readers, job.task, job.start.inputs, job.samples_at_once(ranks.count()), value_bytes)


def summary_of(job: Job, model: Operator, totals: Totals) -> dict[str, Any]:
    """What every run's summary has. `parameters` is of the first fold's model, without a frozen encoder."""
    encoder = job.encoding.preprocessing.encoder
    flops = sum(member.architecture.flops for member in model.members) + (
        EncoderPlan(**encoder).flops if encoder else 0
    )
    size = {"parameters": model.architecture.parameters, "predict_flops": flops, "folds": len(model.members)}
    about: dict[str, Any] = {
        "backbone": job.config.model.backbone,
        "start": job.start.parts,
        "audit": job.start.audit,
    }
    cut = job.encoding.cut
    about["encoder"] = encoder and encoder | (
        {"tried": cut["tried"], "is_cut": bool(cut["kept"])} if cut else {}
    )
    return {"task": job.task.name, "steps": job.steps, **dataclasses.asdict(totals), **size, **about}


def write_results(
    job: Job, model: Operator, weights: Weights, totals: Totals, census: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Returns the summary. The model is saved before any pass that it does not need."""
    config, splits = job.config, {name: held_out(job, name) for name in job.dataset.splits}
    if job.folds:
        whole = {split: job.task.reader(job.dataset, split, job.start.inputs) for split in POOLED}
        splits["calibration"] = HeldOut(whole, job.task, job.start.inputs, job.samples_at_once(ranks.count()))
        splits["calibration"].folds = fold_of_each(job.dataset, len(job.folds), config.seed)
    familiarity = Familiarity.fit(
        model.architecture, *(splits[name].traits(model, CASES) for name in ("train", "val"))
    )
    asked = [
        dict(zip(splits, own, strict=True))
        for own in zip(*(each.by_question() for each in splits.values()), strict=True)
    ]
    safeguards, prices = zip(*(_certified(job, model, own, familiarity) for own in asked), strict=True)
    save_model(job, model, weights, job.steps, safeguards)
    layers, names = census(), job.dataset.questions
    figures, errors = zip(
        *(_measured(job, model, *own) for own in zip(names or [""], asked, safeguards, prices, strict=True)),
        strict=True,
    )
    summary = summary_of(job, model, totals) | {"left_out": _left_out(job)}
    if names:
        summary["questions"] = dict(zip(names, figures, strict=True))
        for split in figures[0].keys() & {"val", "test", "out_of_fold"}:
            summary[split] = figures[0][split] and mean_metrics([own[split] for own in figures], MEANS)
    else:
        summary |= figures[0]
    if config.run.report and not names:
        responses = splits["val"].utilities(
            model, config.sen.utility_samples, 0, foreground=safeguards[0].band
        )
        for name, response in responses.items():
            layers[name]["groups"]["feeds_band"] = response.implies_p.tolist()
    if ranks.rank() == 0:
        means = {
            split: np.ma.masked_invalid([own[split] for own in errors]).mean(0).filled(np.nan)
            for split in errors[0]
        }
        np.savez(file := io.BytesIO(), allow_pickle=False, **means)
        write_whole(job.folder / "errors.npz", file.getvalue())
        write_json(job.folder / "summary.json", summary | {"layers": layers})
    return summary


def _certified(
    job: Job, model: Operator, splits: dict[str, HeldOut], familiarity: Familiarity
) -> tuple[Safeguards, Series]:
    """One question's safeguards, and the price of other limits."""
    config, joint, task = job.config.band, job.config.band.rule == "joint", splits["val"].answering
    calibration = splits["calibration"].score(model, final=True, joint=joint).units
    units = min(side.units for side in calibration)
    prices = price_of_limits(splits["val"].score(model, final=True, joint=joint), config, units)
    band = certify_classes(calibration, task.limits(config, prices, units), pixels=task.pixels)
    reference = reference_from(model, splits["calibration"], calibration, splits["val"])
    return Safeguards(dataclasses.replace(band, folds=len(job.folds)), familiarity, reference), prices


def _measured(
    job: Job,
    model: Operator,
    question: str,
    splits: dict[str, HeldOut],
    safeguards: Safeguards,
    prices: Series,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """One question's figures and each case's error. It also writes what the question's report shows."""
    band, task = safeguards.band, splits["val"].answering
    judged = {name: splits[name].judge(model, safeguards) for name in ("val", "test") if len(splits[name])}
    figures: dict[str, Any] = {"band": dataclasses.asdict(band), "test": None, "other_limits": prices}
    figures |= {name: metrics_of(splits[name], cases, band) for name, cases in judged.items()}
    if job.folds:
        pooled, unguarded = splits["calibration"], dataclasses.replace(safeguards, reference=None)
        figures["out_of_fold"] = metrics_of(pooled, pooled.judge(model, unguarded), band)
    shown = "test" if "test" in judged and judged["test"].tally.sizes.any() else "val"
    if job.config.run.report and judged[shown].tally.sizes.any():
        positive = [question] if question else job.dataset.positive
        assessment = assess(
            splits[shown], judged[shown], figures[shown], model, safeguards, positive, job.start.audit
        )
        if ranks.rank() == 0:
            path = page_folder(job.folder, question) / "report" / "assessment.json"
            write_json(path, assessment | {"left_out": left_out_text(_left_out(job))})
    return figures, {name: task.errors(cases) for name, cases in judged.items()}


def _left_out(job: Job) -> dict[str, int]:
    return {split: int(met.sum()) for split, met in job.left_out.items()}


def whole_weights(engine: Engine) -> list[dict[str, Tensor]]:
    snapshot = engine.snapshot()
    each = ((name, snapshot.read(name, "value")) for name in parameter_shapes(engine.architecture))
    return [{name: weight.to("cpu", copy=True) for name, weight in each if ranks.rank() == 0}]


def save_model(
    job: Job, model: Operator, weights: Weights, steps: int, safeguards: Sequence[Safeguards]
) -> None:
    """A pretrained model has no safeguards. It has learned no label, so it notes no case either."""
    inputs, uses = job.start.inputs, {use: [use] for use in ALL_USES if safeguards}
    uses = {"train": list(POOLED), "val": ["val"]} if job.folds else uses
    known = [remember(use, job.dataset, own, inputs.preprocessing) for use, own in uses.items()]
    members = weights()
    if ranks.rank() == 0:
        provenance = {
            "data": job.dataset.fingerprint,
            "positive": job.dataset.positive,
            "classes": job.dataset.classes,
            "audit": job.start.audit,
            "seed": job.config.seed,
            "steps": steps,
            "versions": {"pnpscale": pnpscale.__version__, "torch": version("torch")},
        }
        others = [member.architecture.groups for member in model.members[1:]]
        questions = job.dataset.questions
        description = Description(
            model.architecture,
            job.encoding.preprocessing,
            None,
            provenance,
            others,
            questions if safeguards else [],
        )
        save_bundle(
            job.folder / "model",
            description,
            weights_of(members, inputs),
            safeguards,
            job.start.known() + known,
        )
