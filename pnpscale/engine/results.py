"""After the last step: certify the band, score the test split once, and write the bundle and summary."""

import dataclasses
import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

import pnpscale
from pnpscale import ranks
from pnpscale.band import Band
from pnpscale.band.certificate import certify_classes
from pnpscale.engine.hardware import choose_dtype
from pnpscale.engine.zero import Engine
from pnpscale.evaluation.assessment import assess, metrics_of
from pnpscale.evaluation.curves import price_of_limits
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.job import Job
from pnpscale.model.bundle import save_bundle
from pnpscale.model.description import Description
from pnpscale.model.familiarity import CASES, Familiarity
from pnpscale.model.operator import parameter_shapes
from pnpscale.storage import write_json, write_whole


@dataclass
class Totals:
    train_flops: int = 0
    train_seconds: float = 0.0
    planning_seconds: float = 0.0  # measuring utilities and trying prunes
    barrier_seconds: float = 0.0  # edits, checkpoints and rebuilds
    startup_seconds: float = 0.0


def held_out(job: Job, split: str, all_cases: bool = False) -> HeldOut:
    readers = {split: job.reader(split, all_cases=all_cases)}
    value_bytes = choose_dtype(job.config.precision, ranks.device()).itemsize
    return HeldOut(readers, job.task, job.samples_at_once(ranks.count()), value_bytes)


def summary_of(job: Job, engine: Engine, totals: Totals) -> dict[str, Any]:
    """What every run's summary has."""
    size = {"parameters": engine.architecture.parameters, "start": job.start.parts}
    return {"task": job.task, "steps": job.steps, **dataclasses.asdict(totals), **size}


def write_results(
    job: Job, engine: Engine, totals: Totals, census: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Returns the summary. The model is saved before any pass that it does not need."""
    config, model = job.config, engine.model
    splits = {name: held_out(job, name) for name in job.dataset.splits}
    calibration = splits["calibration"].score(model, with_bins=True, joint=config.band.rule == "joint").units
    band = certify_classes(calibration, config.band)
    familiarity = Familiarity.fit(*(splits[name].traits(model, CASES) for name in ("train", "val")))
    save_model(job, engine, band, familiarity)
    layers = census()
    judged = {
        name: splits[name].judge(model, band, familiarity) for name in ("val", "test") if len(splits[name])
    }
    summary = summary_of(job, engine, totals) | {"band": dataclasses.asdict(band), "test": None}
    summary |= {name: metrics_of(cases, band) for name, cases in judged.items()}
    summary["other_limits"] = price_of_limits(calibration, judged["val"].scores.cases, config.band)
    if config.run.report:
        shown = "test" if "test" in judged and judged["test"].tally.sizes.any() else "val"
        assessment = assess(splits[shown], judged[shown], model, band, familiarity, job.dataset.positive)
        responses = splits["val"].utilities(model, config.sen.utility_samples, 0, foreground=band)
        for name, response in responses.items():
            layers[name]["groups"]["feeds_band"] = response.implies_p.tolist()
        if ranks.rank() == 0:
            write_json(job.folder / "report" / "assessment.json", assessment)
    if ranks.rank() == 0:
        errors = io.BytesIO()
        np.savez(
            errors, allow_pickle=False, **{name: cases.errors(job.task) for name, cases in judged.items()}
        )
        write_whole(job.folder / "errors.npz", errors.getvalue())
        write_json(job.folder / "summary.json", summary | {"layers": layers})
    return summary


def save_model(job: Job, engine: Engine, band: Band | None, familiarity: Familiarity | None) -> None:
    snapshot, weights = engine.snapshot(), {}
    for name in parameter_shapes(engine.architecture):
        weight = snapshot.read(name, "value")
        if ranks.rank() == 0:
            weights[name] = weight.to("cpu", copy=True)
    if ranks.rank() == 0:
        provenance = {
            "data": job.dataset.fingerprint,
            "positive": job.dataset.positive,
            "seed": job.config.seed,
            "steps": engine.step,
            "versions": {"pnpscale": pnpscale.__version__, "torch": version("torch")},
        }
        description = Description(engine.architecture, job.start.preprocessing, band, provenance)
        save_bundle(job.folder / "model", description, weights, familiarity)
