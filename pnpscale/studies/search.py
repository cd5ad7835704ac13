"""The search: its space, its score, when a trial may be stopped, and what it found."""

import json
import math
from functools import cache
from typing import Any

import yaml

from pnpscale.config.cli import parse
from pnpscale.config.schema import settings as leaves
from pnpscale.config.study import StudySettings
from pnpscale.config.train import TrainConfig
from pnpscale.run.job import Job
from pnpscale.studies.trials import Trial, changed
from pnpscale.system.errors import UserError
from pnpscale.system.journal import Follower
from pnpscale.system.storage import write_json, write_whole

RUNGS = (20, 40, 80)  # where ASHA compares trials, in percent of a run

Space = dict[str, list[Any] | tuple[Any, Any]]  # choices, or the ends of a range


def space_of(settings: StudySettings) -> Space:
    space: Space = {}
    for entry in [*settings.space, *settings.also]:
        key, _, text = entry.partition("=")
        is_range = "|" not in text and ".." in text
        values = [_value(key, part) for part in text.split(".." if is_range else "|")]
        if not is_range:
            space[key] = values
        elif len(values) == 2 and isinstance(values[0], int | float) and 0 < values[0] < values[1]:
            space[key] = values[0], values[1]
        else:
            raise UserError(f"{entry} is not a range from a positive number to a larger one.")
    return space


@cache
def _value(key: str, text: str) -> Any:
    """Typed and checked as on the command line."""
    values = {name: value for name, _, value in leaves(parse("train", TrainConfig, [f"{key}={text}"]))}
    if key not in values or key == "seed" or key.startswith(("run.", "workers", "cluster.")):
        raise UserError(f"A search cannot vary {key}.")
    return values[key]


class Search:
    """`points.json` lists the configs tried so far, which is all that a resume needs."""

    def __init__(self, base: Job, settings: StudySettings) -> None:
        self.base, self.settings, self.space = base, settings, space_of(settings)
        self._path = base.folder / "points.json"
        self._points = json.loads(self._path.read_bytes()) if self._path.exists() else []

    @property
    def trials(self) -> list[Trial]:
        return [
            Trial(self.base, f"config{at}", self.base.config.seed, point)
            for at, point in enumerate(self._points)
        ]

    def preview(self) -> list[Trial]:
        return [Trial(self.base, f"config{at}", 0, {}) for at in range(self.settings.trials)]

    def add(self, point: dict[str, Any]) -> Trial:
        self._points.append(point)
        write_json(self._path, self._points)
        return self.trials[-1]

    def score(self, validation: dict[str, Any]) -> float:
        """Lower is better. FLOPs have a price, or every search would end at the largest model."""
        price = math.log2(1 + self.settings.flop_price)
        return math.log(max(validation["sen_loss"], 1e-9)) + price * math.log(validation["train_flops"])

    def conclude(self) -> dict[str, Any]:
        finished = sorted(
            (trial for trial in self.trials if trial.status == "finished"),
            key=lambda trial: trial.summary["train_flops"],
        )
        if not finished:
            raise UserError(f"No trial finished. See {self.base.folder / 'trials.csv'}.")
        frontier: list[Trial] = []
        for trial in finished:
            if not frontier or trial.val_error < frontier[-1].val_error:
                frontier.append(trial)
        best = min(finished, key=lambda trial: self.score(trial.validations[-1]))
        config = changed(
            self.base.config, {**self.base.recipe.as_keys(), **best.changes, "run.dir": None, "folds": None}
        )
        defaults = {key: value for key, _, value in leaves(TrainConfig())}
        own = {key: value for key, _, value in leaves(config) if value != defaults[key]}
        write_whole(self.base.folder / "best.yaml", yaml.safe_dump(own, sort_keys=False).encode())
        return {"best": best.arm, "frontier": [trial.arm for trial in frontier]}


def may_be_stopped(job: Job, step: int) -> bool:
    """Not before its first chance to grow, nor while its newest groups are still warming up."""
    sen = job.config.sen
    # Asked between rungs, ASHA would enter this score at an earlier rung that the trial was excused from.
    if step == job.steps or not any(step - job.interval < rung * job.steps / 100 <= step for rung in RUNGS):
        return False
    if sen.rule == "none" or step > (1 - job.config.train.decay) * job.steps + sen.patience * job.interval:
        return True
    decisions = [edit for edit in Follower(job.folder / "edits.jsonl").new_records() if edit["step"] <= step]
    grown = [edit["step"] for edit in decisions if edit["action"] == "grow"]
    return bool(decisions) and (not grown or step - grown[-1] >= sen.cooldown * job.interval)
