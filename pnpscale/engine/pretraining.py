"""The parts of a run that differ without labels: how it is validated, and how it ends."""

import dataclasses
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from pnpscale.decode.labels import LABEL_NAMES, Label
from pnpscale.engine.feed import batches
from pnpscale.engine.results import held_out, save_model, summary_of, whole_weights
from pnpscale.engine.trainer import Trainer
from pnpscale.evaluation.geometry import feature_map
from pnpscale.evaluation.monitor import GuardState, Monitor
from pnpscale.objectives.self_supervised import SelfSupervised
from pnpscale.system import ranks
from pnpscale.system.errors import Diverged
from pnpscale.system.storage import write_json

VALIDATION_VIEWS = 192  # cases whose views the validation loss is taken on


class Pretrainer(Trainer):
    validation: Monitor

    @property
    def done(self) -> bool:
        return super().done or self.validation.state.collapsed

    def validate(self) -> float:
        """The run ends with its best checkpoint, so each new best is saved, and so is a collapse."""
        loss = super().validate()
        shortfall = self.validation.shortfall(self.record["val_distance"], self.record["val_probe_auc"])
        if shortfall is not None and (not self._best or shortfall <= self._best["shortfall"]):
            self._best: dict[str, Any] = {"step": self.engine.step, "shortfall": shortfall}
        self.checkpoint_due |= self.done or self._best.get("step") == self.engine.step
        return loss

    def finish(self) -> None:
        self._count_time()
        job = self.job
        monitor = self.validation
        steps = self.engine.step
        layers = self.manager.census(self.engine.architecture)
        if not self._best:
            raise Diverged(
                "The features collapsed at once. Try a lower train.learning_rate or more ssl.repulsion."
            )
        self._rebuild(self.saver.load(self._best["step"]), torch.float32)
        save_model(job, self.engine.model, partial(whole_weights, self.engine), self.engine.step, ())
        summary = summary_of(job, self.engine.model, self.totals) | dataclasses.asdict(monitor.state)
        summary |= {
            "steps": steps,
            "best_step": self.engine.step,
            "val": monitor.geometry(self.engine.model),
            "test": None,
        }
        if job.config.run.report:
            names = np.array([LABEL_NAMES[label] for label in Label])[monitor.cases.labels]
            points = feature_map(monitor.cases, self.engine.model, names)
            if ranks.rank() == 0:
                write_json(job.folder / "report" / "assessment.json", {"features": points, "examples": {}})
        if ranks.rank() == 0:
            write_json(job.folder / "summary.json", summary | {"layers": layers})
        self.tracker.conclude(summary)

    def _validation(self, state: dict[str, Any]) -> Monitor:
        job, self._best = self.job, state.get("best") or {}
        monitor = Monitor(
            cast(SelfSupervised, self.objective),
            list(
                batches(
                    job,
                    job.reader("val", all_cases=True),
                    range(-(-VALIDATION_VIEWS // job.batch_size)),
                    self.engine.dtype,
                )
            ),
            lambda: self.engine.teacher,  # each edit replaces the engine
            held_out(job, "val", all_cases=True),
            {split: held_out(job, split) for split in ("train", "val")},
            GuardState(**state.get("guard", {})),
        )
        if "guard" not in state:
            monitor.state.untrained = monitor.geometry(self.engine.model)
            monitor.state.peak_distance = monitor.state.untrained["distance"] or 0.0
        return monitor

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"guard": dataclasses.asdict(self.validation.state), "best": self._best}
