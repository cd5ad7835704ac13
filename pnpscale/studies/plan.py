"""A study made ready: its baseline, its length, and the record that fixes its rule before any trial runs."""

import dataclasses
import time

from upath import UPath

from pnpscale.config.study import StudyConfig
from pnpscale.decode.labels import Label
from pnpscale.run.job import Job, checked_job, run_folder
from pnpscale.run.saved_settings import claim_folder, earlier_settings
from pnpscale.studies.claim import Claim
from pnpscale.studies.planted import pack_planted
from pnpscale.studies.search import Search, space_of
from pnpscale.studies.trials import changed
from pnpscale.system.errors import UserError

RECORD = "study.yaml"
PLANNED_SHARE = 0.8  # of the budget; estimates are rough, and tuning may add trials
LEAST_STEPS = 100


def baseline(config: StudyConfig, folder: UPath | None = None) -> Job:
    """Finds the mistakes that can be known without Ray."""
    if config.study.kind == "search":
        space_of(config.study)
    folder = folder or run_folder(config, RECORD)
    if config.model.tuning_epochs:
        raise UserError("A study's trials share one frozen encoder. Leave out model.tuning_epochs.")
    own = changed(config, {"run.dir": str(folder), "folds": config.folds or 1, "model.tuning_epochs": 0.0})
    if config.study.planted:
        if config.data.path:
            raise UserError("A planted study generates its data. Leave out data.path.")
        if not (folder / "phantoms" / "dataset.json").exists():
            pack_planted(folder / "phantoms", config.study.planted, config.seed)
    if not own.train.steps and (folder / RECORD).exists() and (folder / "trials").exists():
        own.train.steps = earlier_settings(folder / RECORD)["train.steps"]
    job = checked_job(own, folder / RECORD, time.time())
    job.config.data.path = str(job.dataset.root)
    if config.study.kind == "claim" and sum(job.dataset.splits["test"].labels[: Label.IGNORE]) < 2:
        raise UserError(f"{job.dataset.root} has no labelled test split to compare the arms on.")
    return job


def planned(config: StudyConfig, base: Job, resource: str) -> tuple[Claim | Search, str]:
    """The study, shortened to fit its budget unless its steps were given, and what to tell of its cost."""
    kind, budget = Claim if config.study.kind == "claim" else Search, config.study.hours

    def hours(job: Job) -> float:
        return sum(trial.expected_seconds(resource) for trial in kind(job, config.study).preview()) / 3600

    usual = base.steps
    while not base.config.train.steps and hours(base) > PLANNED_SHARE * budget and base.steps > LEAST_STEPS:
        base = dataclasses.replace(base, steps=max(int(0.85 * base.steps), LEAST_STEPS))
    trials, unit = kind(base, config.study).preview(), "core" if resource == "CPU" else resource
    text = (
        f"About {len(trials)} trials from a baseline of {base.steps:,} steps: "
        f"{sum(trial.expected_flops for trial in trials):.1e} FLOPs, "
        f"or {hours(base):.2g} {unit}-hours of {budget:g}."
    )
    if hours(base) > budget and not (base.folder / "trials").exists() and not config.run.dry:
        raise UserError(f"{text} Raise study.hours, or lower train.steps.")
    if base.steps < usual:
        text += f" A run of train takes {usual:,} steps; raise study.hours for that."
    if not config.run.dry:
        record = base.record(config)
        claim_folder(base.folder / RECORD, record)
        base.encoding.prepare()
    return kind(base, config.study), text
