"""The parts of a run that differ without labels: how it is validated, and how it ends."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pnpscale import ranks
from pnpscale.config.pretrain import PretrainConfig
from pnpscale.data.dataset import Label
from pnpscale.data.items import LABEL_NAMES
from pnpscale.engine.feed import batches
from pnpscale.engine.results import Totals, held_out, save_model, summary_of
from pnpscale.engine.zero import Engine
from pnpscale.evaluation.geometry import feature_map
from pnpscale.evaluation.monitor import GuardState, Monitor
from pnpscale.job import Job
from pnpscale.objectives.self_supervised import Dino, SelfSupervised, Sigreg
from pnpscale.storage import write_json

VALIDATION_VIEWS = 192  # cases whose views the validation loss is taken on


def self_supervised(job: Job, step: int, state: dict[str, list[float]]) -> SelfSupervised:
    assert isinstance(job.config, PretrainConfig)
    run = job.config.ssl, job.steps, job.batch_size, step
    return Dino(*run, state) if job.config.ssl.kind == "dino" else Sigreg(*run)


def monitor_of(
    job: Job, objective: SelfSupervised, engine: Callable[[], Engine], saved: dict[str, Any]
) -> Monitor:
    """`engine` gives the present one, since each edit replaces it."""
    steps = range(-(-VALIDATION_VIEWS // job.batch_size))
    monitor = Monitor(
        objective,
        list(batches(job, job.reader("val", all_cases=True), steps, engine().dtype)),
        lambda: engine().teacher,
        held_out(job, "val", all_cases=True),
        {split: held_out(job, split) for split in ("train", "val")},
        GuardState(**saved),
    )
    if not saved:
        monitor.state.untrained = monitor.geometry(engine().model)
        monitor.state.peak_distance = monitor.state.untrained["distance"] or 0.0
    return monitor


def write_pretrained(
    job: Job, engine: Engine, monitor: Monitor, totals: Totals, layers: dict[str, Any], steps: int
) -> dict[str, Any]:
    """`engine` holds the best checkpoint, of a run that took `steps`. Returns the summary."""
    assert engine.dtype == torch.float32
    save_model(job, engine, None)
    summary = summary_of(job, engine, totals) | dataclasses.asdict(monitor.state)
    summary |= {"steps": steps, "best_step": engine.step, "val": monitor.geometry(engine.model), "test": None}
    if job.config.run.report:
        names = np.array([LABEL_NAMES[label] for label in Label])[monitor.cases.labels]
        points = feature_map(monitor.cases, engine.model, names)
        if ranks.rank() == 0:
            write_json(job.folder / "report" / "assessment.json", {"features": points, "examples": {}})
    if ranks.rank() == 0:
        write_json(job.folder / "summary.json", summary | {"layers": layers})
    return summary
