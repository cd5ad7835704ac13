"""After the last step: certify the band, score the test split once, and write the bundle and summary."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pnpscale import ranks
from pnpscale.band.certificate import certify_classes
from pnpscale.band.metrics import error_rates, quality
from pnpscale.engine.evaluation import Evaluation
from pnpscale.engine.zero import Engine
from pnpscale.job import Job
from pnpscale.model.bundle import Description, save_bundle
from pnpscale.model.operator import parameter_shapes
from pnpscale.storage import write_json


@dataclass
class Totals:
    train_flops: int = 0
    train_seconds: float = 0.0
    planning_seconds: float = 0.0  # measuring utilities and trying prunes
    barrier_seconds: float = 0.0  # edits, checkpoints and rebuilds
    startup_seconds: float = 0.0


def write_results(job: Job, engine: Engine, totals: Totals, layers: dict[str, Any]) -> None:
    config, dataset = job.config, job.dataset
    negatives, positives = Evaluation(job, "calibration").score(engine, for_band=True).units
    band = certify_classes(negatives, positives, config.band.epsilon, config.band.delta)
    summary = {"task": job.task, "steps": job.steps, **dataclasses.asdict(totals)}
    summary |= {"parameters": engine.architecture.parameters, "band": dataclasses.asdict(band)}
    for split in ("val", "test"):
        summary[split] = None
        if dataset.splits[split].samples:
            scores = Evaluation(job, split).score(engine, for_band=True)
            # Pixel error rates are means over images, as in the certificate.
            counted = scores.units if job.task == "segment" else scores.cases
            summary[split] = scores.metrics | quality(band, *scores.cases) | error_rates(band, *counted)
    snapshot, weights = engine.snapshot(), {}
    for name in parameter_shapes(engine.architecture):
        weight = snapshot.read(name, "value")
        if ranks.rank() == 0:
            weights[name] = weight.to("cpu", copy=True)
    if ranks.rank() == 0:
        provenance = {
            "data": dataset.fingerprint,
            "positive": dataset.positive,
            "seed": config.seed,
            "steps": job.steps,
        }
        save_bundle(
            job.folder / "model",
            Description(engine.architecture, dataset.preprocessing, band, provenance),
            weights,
        )
        write_json(job.folder / "summary.json", summary | {"layers": layers})
