"""After the last step: certify the band, score the test split once, and write the bundle and summary."""

import dataclasses
import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

import pnpscale
from pnpscale.band.certificate import certify_classes
from pnpscale.deploy.bundle import save_bundle
from pnpscale.deploy.description import Description
from pnpscale.deploy.known_cases import ALL_USES, remember
from pnpscale.engine.hardware import choose_dtype
from pnpscale.engine.zero import Engine
from pnpscale.evaluation.assessment import assess, metrics_of
from pnpscale.evaluation.calibration import reference_from
from pnpscale.evaluation.curves import price_of_limits
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.wording import left_out_text
from pnpscale.model.familiarity import CASES, Familiarity
from pnpscale.model.operator import parameter_shapes
from pnpscale.model.safeguards import Safeguards
from pnpscale.run.job import Job
from pnpscale.system import ranks
from pnpscale.system.storage import write_json, write_whole


@dataclass
class Totals:
    train_flops: int = 0
    train_seconds: float = 0.0
    planning_seconds: float = 0.0  # measuring utilities and trying prunes
    barrier_seconds: float = 0.0  # edits, checkpoints and rebuilds
    startup_seconds: float = 0.0
    skipped_steps: int = 0  # whose gradient was not finite


def held_out(job: Job, split: str, all_cases: bool = False) -> HeldOut:
    readers = {split: job.reader(split, all_cases=all_cases)}
    value_bytes = choose_dtype(job.config.precision, ranks.device()).itemsize
    return HeldOut(readers, job.task, job.start.inputs, job.samples_at_once(ranks.count()), value_bytes)


def summary_of(job: Job, engine: Engine, totals: Totals) -> dict[str, Any]:
    """What every run's summary has."""
    size = {"parameters": engine.architecture.parameters, "start": job.start.parts, "audit": job.start.audit}
    return {"task": job.task.name, "steps": job.steps, **dataclasses.asdict(totals), **size}


def write_results(
    job: Job, engine: Engine, totals: Totals, census: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Returns the summary. The model is saved before any pass that it does not need."""
    config, model = job.config, engine.model
    splits = {name: held_out(job, name) for name in job.dataset.splits}
    joint, task = config.band.rule == "joint", splits["val"].answering
    calibration = splits["calibration"].score(model, final=True, joint=joint).units
    prices = price_of_limits(splits["val"].score(model, final=True, joint=joint), config.band)
    limits = task.limits(config.band, prices, min(side.units for side in calibration))
    traits = [splits[name].traits(model, CASES) for name in ("train", "val")]
    familiarity = Familiarity.fit(engine.architecture, *traits)
    band = certify_classes(calibration, limits, pixels=task.pixels)
    reference = reference_from(model, splits["calibration"], calibration, splits["val"])
    safeguards = Safeguards(band, familiarity, reference)
    save_model(job, engine, safeguards)
    layers = census()
    judged = {name: splits[name].judge(model, safeguards) for name in ("val", "test") if len(splits[name])}
    summary = summary_of(job, engine, totals) | {"band": dataclasses.asdict(band), "test": None}
    summary |= {name: metrics_of(splits[name], cases, band) for name, cases in judged.items()}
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


def save_model(job: Job, engine: Engine, safeguards: Safeguards | None) -> None:
    """A pretrained model has no safeguards. It has learned no label, so it notes no case either."""
    uses = ALL_USES if safeguards else ()
    known = [remember(use, job.dataset, [use], job.start.inputs.preprocessing) for use in uses]
    snapshot, weights = engine.snapshot(), {}
    for name in parameter_shapes(engine.architecture):
        weight = snapshot.read(name, "value")
        if ranks.rank() == 0:
            weights[name] = weight.to("cpu", copy=True)
    if ranks.rank() == 0:
        provenance = {
            "data": job.dataset.fingerprint,
            "positive": job.dataset.positive,
            "classes": job.dataset.classes,
            "audit": job.start.audit,
            "seed": job.config.seed,
            "steps": engine.step,
            "versions": {"pnpscale": pnpscale.__version__, "torch": version("torch")},
        }
        band = safeguards.band if safeguards else None
        description = Description(engine.architecture, job.start.inputs.preprocessing, band, provenance)
        save_bundle(job.folder / "model", description, weights, safeguards, job.start.known() + known)
