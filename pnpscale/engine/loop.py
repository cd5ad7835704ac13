"""What every rank runs, from a snapshot to the last step."""

import contextlib
import dataclasses
import gc
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pnpscale import ranks
from pnpscale.data.batches import training_batches
from pnpscale.data.order import share
from pnpscale.engine import checkpoints
from pnpscale.engine.failures import explained
from pnpscale.engine.hardware import choose_dtype, memory_check
from pnpscale.engine.results import Totals, held_out, write_results
from pnpscale.engine.zero import Engine
from pnpscale.job import Job
from pnpscale.journal import Journal
from pnpscale.model.operator import normalise
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.objectives.band import BandLoss
from pnpscale.objectives.supervised import Supervised
from pnpscale.report.tracking import Tracker
from pnpscale.sen.edits import Edit, edited
from pnpscale.sen.manager import GateManager, GateState
from pnpscale.sen.utility import Utilities

PULSE_STEPS = 10  # between the moments at which the ranks compare notes


def train(job: Job, stop_requested: Callable[[], bool] = lambda: False) -> None:
    """Once `stop_requested` is true on any rank, all write a checkpoint and return."""
    gc.freeze()  # DeepSpeed collects garbage at each rebuild, and would walk all that the imports made
    with explained(job), contextlib.closing(Run(job, stop_requested)) as run:
        while run.engine.step < job.steps and not run.stopping:
            until = job.next_validation(run.engine.step)
            run.take_steps(until)
            edits = run.plan_edits(run.validate()) if run.engine.step == until else []
            if edits or run.checkpoint_due:
                run.barrier(edits)
        run.saver.wait()
        if run.engine.step == job.steps:
            run.finish()
        run.engine.close()


class Run:
    def __init__(self, job: Job, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self.job, self.config, self._stop_requested = job, job.config, stop_requested
        first = first_snapshot(job.architecture, job.config.seed, -job.prior_shift)
        resumed = checkpoints.latest(job.folder / "checkpoints")
        snapshot, state, faults = resumed or (first, {}, [])
        dtype = choose_dtype(job.config.precision, ranks.device())
        self.totals, self._best = Totals(**state.get("totals", {})), state.get("best")
        self.manager = GateManager(
            job.config.sen, GateState(**state.get("gates", {})), job.config.seed, memory_check(job, dtype)
        )
        self.objective = _objective(job, state.get("objective", {}))
        self.engine = Engine(snapshot, job.config, dtype)
        self.reader = job.reader("train", job.repeats)
        self.validation = held_out(job, "val")
        self.saver = checkpoints.Saver(job.folder / "checkpoints", job.config.run.keep)
        self.tracker = Tracker(job, active=ranks.rank() == 0)
        self.metrics, self.edits = (
            Journal(job.folder / name, snapshot.step, writes=ranks.rank() == 0, copy_to=self.tracker.add)
            for name in ("metrics.jsonl", "edits.jsonl")
        )
        self._notice = " ".join([*faults, f"Resumed from step {snapshot.step} instead."]) if faults else ""
        self._record: dict[str, Any] = {}  # the latest step's line
        self.stopping = self.checkpoint_due = False
        self.totals.startup_seconds = time.time() - job.started
        self._clock = self._checkpointed = time.monotonic()

    def take_steps(self, until: int) -> None:
        """Returns sooner when a checkpoint is due."""
        job, engine = self.job, self.engine
        batches = training_batches(
            self.reader,
            range(engine.step, until),
            batch_size=job.batch_size,
            seed=self.config.seed,
            slots=share(job.batch_size, ranks.rank(), ranks.count()),
            augmentation=self.config.augment,
            size=engine.architecture.size,
            device=ranks.device(),
        )
        flops = job.batch_size * engine.architecture.training_flops
        for images, labels in batches:
            tensors = normalise(images, job.dataset.preprocessing), labels
            parts = list(
                zip(*(tensor.tensor_split(self.config.train.accumulation) for tensor in tensors), strict=True)
            )
            rate = job.learning_rate(engine.step)
            loss = engine.train_step(parts, job.batch_size, rate, self.objective.losses)
            self.objective.end_step(job.batch_size)
            self.totals.train_flops += flops
            logged = engine.step % self.config.train.log_every == 0
            if logged or engine.step % PULSE_STEPS == 0 or engine.step == until:
                self._record = {"step": engine.step, "loss": self._pulse(loss, until), "learning_rate": rate}
                if logged and engine.step < until:  # at `until`, validation completes the line
                    self._log({})
                if self.checkpoint_due:
                    return

    def _pulse(self, own_loss: torch.Tensor, until: int) -> float:
        """Pool the loss, and with it what only some ranks may know."""
        # A checkpoint waits a while for a validation, which tells whether it is the best.
        patience = self.config.run.checkpoint_seconds * (1 if self.engine.step == until else 2)
        late = time.monotonic() - self._checkpointed >= patience
        own = [own_loss.item(), self._stop_requested(), late, self.saver.busy]
        loss, stop, overdue, busy = ranks.total(torch.tensor(own)).tolist()
        if not busy:
            self.saver.advance()
        self.stopping = bool(stop)
        self.checkpoint_due = bool(stop or (overdue and not busy)) or self.engine.step == self.job.steps
        return self._finite(loss)

    def _log(self, more: dict[str, Any]) -> None:
        self.metrics.add(self._record | more | ({"notice": self._notice} if self._notice else {}))
        self._notice = ""

    def validate(self) -> float:
        scores = self.validation.score(self.engine.model)
        loss = self._finite(scores.watched_loss)
        metrics = {f"val_{name}": value for name, value in scores.metrics.items()}
        size = self.engine.architecture.parameters
        self._record |= metrics | {
            "sen_loss": loss,
            "parameters": size,
            "train_flops": self.totals.train_flops,
        }
        self._log(self.objective.state)
        return loss

    def plan_edits(self, loss: float) -> list[Edit]:
        """At a plateau, reduce the utilities over the ranks and make one plan for all of them."""
        engine = self.engine
        if not (self.manager.due(loss) and self.job.may_edit(engine.step)):
            return []
        began = time.monotonic()
        utilities = self._utilities()
        plan = self.manager.plan(
            engine.architecture, loss, utilities, partial(self.validation.loss_without, engine.model)
        )
        ranks.require_agreement(plan, "the edits to make")
        self.edits.add(*({"step": engine.step, **dataclasses.asdict(edit)} for edit in plan))
        self.edits.flush()
        self.totals.planning_seconds += time.monotonic() - began
        return [edit for edit in plan if edit.action != "skip"]

    def barrier(self, edits: list[Edit]) -> None:
        """Edit the snapshot, begin its checkpoint, and rebuild the engine in the same processes."""
        began = time.monotonic()
        self.saver.wait()  # or two snapshots would be in memory
        snapshot = checkpoints.spread(edited(self.engine.snapshot(), edits, self.config.seed))
        self._finite(sum(ranks.gather(sum(tensor.sum().item() for tensor in snapshot.held.values()))))
        self.metrics.flush()
        self._count_time()
        loss = self._record.get("val_loss")
        if loss is not None and (not self._best or loss < self._best["val_loss"]):
            self._best = {"step": snapshot.step, "val_loss": loss}
        state = {"totals": dataclasses.asdict(self.totals), "gates": dataclasses.asdict(self.manager.state)}
        self.saver.begin(snapshot, state | {"objective": self.objective.state, "best": self._best})
        if edits:
            self._rebuild(snapshot, self.engine.dtype)
        self._checkpointed = time.monotonic()
        self.totals.barrier_seconds += self._checkpointed - began

    def finish(self) -> None:
        self._count_time()
        if self.engine.dtype != torch.float32:  # the band must fit the scores that predict will give
            self._rebuild(checkpoints.spread(self.engine.snapshot()), torch.float32)
        self._utilities()
        layers = self.manager.census(self.engine.architecture)
        self.tracker.conclude(write_results(self.job, self.engine, self.totals, layers))

    def close(self) -> None:
        self.saver.close()
        self.tracker.close()

    def _utilities(self) -> dict[str, Utilities]:
        sen = self.config.sen
        utilities = self.validation.utilities(self.engine.model, sen.utility_samples, sen.lambda_bg)
        self.manager.record(self.engine.architecture, utilities)
        return utilities

    def _rebuild(self, snapshot: Snapshot, dtype: torch.dtype) -> None:
        self.engine.close()
        self.engine = Engine(snapshot, self.config, dtype)

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.totals.train_seconds += self._clock - before

    def _finite(self, value: float) -> float:
        if not math.isfinite(value):
            self.saver.wait()  # all ranks are here, so the last good checkpoint can be completed
            raise FloatingPointError(f"The loss is not finite at step {self.engine.step}")
        return value


def _objective(job: Job, state: dict[str, list[float]]) -> Supervised:
    if job.config.loss.kind == "band":
        return BandLoss(job.config, job.prior_shift, job.class_shares, state)
    return Supervised(job.prior_shift)
