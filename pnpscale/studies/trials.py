"""A trial is one run in a study's folder, which holds all that is known about it."""

import copy
import dataclasses
import io
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from upath import UPath

from pnpscale.config.schema import assign, settings
from pnpscale.config.train import TrainConfig
from pnpscale.data.folds import Fold
from pnpscale.run.job import Job, prepare
from pnpscale.sen.budget import largest_architecture
from pnpscale.system.journal import Follower
from pnpscale.system.storage import write_csv, write_whole
from pnpscale.tasks.base import Answering

GROWTH = 1.7  # the usual cost of a run that grows, over that of its first model
STEP_SECONDS, RUN_SECONDS = 0.012, 2.0  # DeepSpeed's own, and that of the final evaluation
FLOPS_PER_SECOND = {"CPU": 3e10, "GPU": 2e13}  # of a core as measured; of a GPU, a guess


def changed(config: TrainConfig, changes: Mapping[str, Any]) -> TrainConfig:
    """A plain training config, with these dotted keys replaced."""
    names = (field.name for field in dataclasses.fields(TrainConfig))
    result = TrainConfig(**{name: copy.deepcopy(getattr(config, name)) for name in names})
    for key, value in changes.items():
        assign(result, key, value)
    return result


def error_name(job: Job) -> str:
    return cast(Answering, job.task).error_name


@dataclass(frozen=True)
class Trial:
    base: Job
    arm: str
    seed: int
    changes: Mapping[str, Any]
    # The training cases that it is tested on.
    held_out: np.ndarray | None = dataclasses.field(default=None, compare=False)

    @property
    def folder(self) -> UPath:
        return self.base.folder / "trials" / f"{self.arm}-seed{self.seed}"

    @cached_property
    def config(self) -> TrainConfig:
        own = self.base.recipe.as_keys() | {
            "seed": self.seed,
            "run.dir": str(self.folder),
            "run.report": False,
        }
        own["run.cache"] = str(self.base.encoding.folder)
        own["wandb.group"] = self.base.config.wandb.group or self.base.folder.name
        return changed(self.base.config, own | dict(self.changes))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Equal for two trials that would compute the same."""
        return {key: value for key, _, value in settings(self.config) if key != "run.dir"}

    def job(self) -> Job:
        job = prepare(self.config, time.time())
        if self.held_out is None:
            return job
        tested = np.append(self.held_out, np.ones(job.dataset.splits["test"].samples, bool))
        parts = Fold.of(job.dataset, train=(["train"], ~self.held_out), test=(["train", "test"], tested))
        resplit = dataclasses.replace(job, dataset=parts)
        vars(resplit)["start"] = job.start
        return resplit

    @property
    def status(self) -> str:
        """finished, diverged, failed, stopped or pending."""
        if (self.folder / "summary.json").exists():
            return "finished"
        return self.ending.partition(":")[0] or "pending"

    @property
    def ending(self) -> str:
        path = self.folder / "ending.txt"
        return path.read_text("utf-8") if path.exists() else ""

    def end(self, status: str, reason: object) -> None:
        write_whole(self.folder / "ending.txt", f"{status}: {reason}".encode())

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_bytes())

    @cached_property
    def validations(self) -> list[dict[str, Any]]:
        return [line for line in Follower(self.folder / "metrics.jsonl").new_records() if "sen_loss" in line]

    @property
    def seconds(self) -> float:
        """Spent on it, as of its last checkpoint."""
        if self.status == "finished":
            return self.summary["train_seconds"]
        try:
            saved = max(self.folder.glob("checkpoints/*/snapshot.json"), key=str).read_bytes()
            return json.loads(saved)["state"]["totals"]["train_seconds"]
        except (ValueError, FileNotFoundError):  # there is none, or it has just been replaced
            return 0.0

    def errors(self, split: str) -> np.ndarray | None:
        """Per case, and NaN where it has no label. None unless the trial finished."""
        if self.status != "finished":
            return None
        return np.load(io.BytesIO((self.folder / "errors.npz").read_bytes()))[split]

    @property
    def val_error(self) -> float:
        errors = self.errors("val")
        return float("inf") if errors is None else float(np.nanmean(errors))

    @cached_property
    def expected_flops(self) -> float:
        job = dataclasses.replace(self.base, config=self.config)
        full = largest_architecture(job.config.sen, job.architecture)
        per_sample = min(GROWTH * job.architecture.training_flops, full.training_flops)
        return per_sample * (job.config.train.steps or 0) * (job.config.train.batch_size or job.batch_size)

    def expected_seconds(self, resource: str) -> float:
        """Of one worker, summed over the workers."""
        overhead = (self.config.train.steps or 0) * STEP_SECONDS + RUN_SECONDS
        return self.expected_flops / FLOPS_PER_SECOND[resource] + overhead * self.config.workers


def retry_failed(study: UPath) -> None:
    """What made a trial fail may have been put right since."""
    for ending in study.glob("trials/*/ending.txt"):
        if ending.read_bytes().startswith(b"failed"):
            ending.unlink()


def write_trials(folder: UPath, trials: list[Trial]) -> list[dict[str, Any]]:
    """`trials.csv`, which leaves the test split out. Returns its rows."""
    keys, rows = dict.fromkeys(key for trial in trials for key in trial.changes), []
    for trial in trials:
        done = trial.summary if trial.status == "finished" else {}
        row = {"arm": trial.arm, "seed": trial.seed, "status": trial.status}
        row |= {name: done.get(name) for name in ("parameters", "train_flops", "train_seconds")}
        row |= {"val_error": trial.val_error if done else None, "val_loss": done.get("val", {}).get("loss")}
        rows.append(row | {key: trial.changes.get(key) for key in keys} | {"ending": trial.ending})
    write_csv(folder / "trials.csv", rows[0], (row.values() for row in rows))
    return rows
