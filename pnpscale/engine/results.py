"""After the last step: certify the band, score the test split once, and write the bundle and summary."""

import dataclasses
import io
from collections.abc import Callable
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
from pnpscale.engine.hardware import choose_dtype
from pnpscale.engine.zero import Engine
from pnpscale.evaluation.assessment import assess, metrics_of
from pnpscale.evaluation.calibration import reference_from
from pnpscale.evaluation.curves import price_of_limits
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.wording import left_out_text
from pnpscale.model.encoder import EncoderPlan
from pnpscale.model.familiarity import CASES, Familiarity
from pnpscale.model.operator import Operator, parameter_shapes
from pnpscale.model.safeguards import Safeguards
from pnpscale.run.job import Job
from pnpscale.system import ranks
from pnpscale.system.storage import write_json, write_whole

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
    joint, task = config.band.rule == "joint", splits["val"].answering
    calibration = splits["calibration"].score(model, final=True, joint=joint).units
    units = min(side.units for side in calibration)
    prices = price_of_limits(splits["val"].score(model, final=True, joint=joint), config.band, units)
    limits = task.limits(config.band, prices, units)
    traits = [splits[name].traits(model, CASES) for name in ("train", "val")]
    familiarity = Familiarity.fit(model.architecture, *traits)
    band = dataclasses.replace(certify_classes(calibration, limits, pixels=task.pixels), folds=len(job.folds))
    reference = reference_from(model, splits["calibration"], calibration, splits["val"])
    safeguards = Safeguards(band, familiarity, reference)
    save_model(job, model, weights, job.steps, safeguards)
    layers = census()
    judged = {name: splits[name].judge(model, safeguards) for name in ("val", "test") if len(splits[name])}
    summary = summary_of(job, model, totals) | {"band": dataclasses.asdict(band), "test": None}
    summary |= {name: metrics_of(splits[name], cases, band) for name, cases in judged.items()}
    if job.folds:
        pooled = splits["calibration"]
        summary["out_of_fold"] = metrics_of(
            pooled, pooled.judge(model, dataclasses.replace(safeguards, reference=None)), band
        )
    summary["other_limits"] = prices
    summary["left_out"] = left_out = {split: int(met.sum()) for split, met in job.left_out.items()}
    if config.run.report:
        shown = "test" if "test" in judged and judged["test"].tally.sizes.any() else "val"
        assessment = assess(
            splits[shown], judged[shown], model, safeguards, job.dataset.positive, job.start.audit
        )
        assessment["left_out"] = left_out_text(left_out)
        responses = splits["val"].utilities(model, config.sen.utility_samples, 0, foreground=band)
        for name, response in responses.items():
            layers[name]["groups"]["feeds_band"] = response.implies_p.tolist()
        if ranks.rank() == 0:
            write_json(job.folder / "report" / "assessment.json", assessment)
    if ranks.rank() == 0:
        errors = io.BytesIO()
        np.savez(errors, allow_pickle=False, **{name: task.errors(cases) for name, cases in judged.items()})
        write_whole(job.folder / "errors.npz", errors.getvalue())
        write_json(job.folder / "summary.json", summary | {"layers": layers})
    return summary


def whole_weights(engine: Engine) -> list[dict[str, Tensor]]:
    snapshot = engine.snapshot()
    each = ((name, snapshot.read(name, "value")) for name in parameter_shapes(engine.architecture))
    return [{name: weight.to("cpu", copy=True) for name, weight in each if ranks.rank() == 0}]


def save_model(
    job: Job, model: Operator, weights: Weights, steps: int, safeguards: Safeguards | None
) -> None:
    """A pretrained model has no safeguards. It has learned no label, so it notes no case either."""
    inputs, uses = job.start.inputs, {use: [use] for use in ALL_USES if safeguards}
    uses = {"train": list(POOLED), "val": ["val"]} if job.folds else uses
    known, members = (
        [remember(use, job.dataset, own, inputs.preprocessing) for use, own in uses.items()],
        weights(),
    )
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
        band, others = (
            safeguards.band if safeguards else None,
            [member.architecture.groups for member in model.members[1:]],
        )
        description = Description(model.architecture, job.encoding.preprocessing, band, provenance, others)
        save_bundle(
            job.folder / "model",
            description,
            weights_of(members, inputs),
            safeguards,
            job.start.known() + known,
        )
