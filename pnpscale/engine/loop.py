"""What every rank runs, from a snapshot to the last step."""

import contextlib
import dataclasses
import gc
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pnpscale import ranks
from pnpscale.devices import full_precision
from pnpscale.engine import checkpoints
from pnpscale.engine.failures import explained
from pnpscale.engine.feed import batches, starting_snapshot
from pnpscale.engine.hardware import choose_dtype, memory_check
from pnpscale.engine.pretraining import monitor_of, self_supervised, write_pretrained
from pnpscale.engine.results import Totals, held_out, write_results
from pnpscale.engine.zero import Engine
from pnpscale.errors import Diverged
from pnpscale.evaluation.monitor import Monitor
from pnpscale.job import Job
from pnpscale.journal import Journal
from pnpscale.model.snapshot import Snapshot
from pnpscale.objectives.band import BandLoss
from pnpscale.objectives.objective import Objective
from pnpscale.objectives.self_supervised import SelfSupervised
from pnpscale.objectives.supervised import Supervised
from pnpscale.report.tracking import Tracker
from pnpscale.sen.edits import Edit, edited
from pnpscale.sen.manager import GateManager, GateState
from pnpscale.sen.utility import Utilities

PULSE_STEPS = 10  # between the moments at which the ranks compare notes
MOST_SKIPS, SKIP_WINDOW = 20, 200  # so many skipped steps among so many stop the run


def train(job: Job, stop_requested: Callable[[], bool] = lambda: False) -> None:
    """Once `stop_requested` is true on any rank, all write a checkpoint and return."""
    gc.freeze()  # DeepSpeed collects garbage at each rebuild, and would walk all that the imports made
    with explained(job), full_precision(), contextlib.closing(Run(job, stop_requested)) as run:
        try:
            while not (run.done or run.stopping):
                until = job.next_validation(run.engine.step)
                run.take_steps(until)
                edits = run.plan_edits(run.validate()) if run.engine.step == until else []
                if edits or run.checkpoint_due:
                    run.barrier(edits)
        except FloatingPointError:  # on all ranks at once, and a study goes on in the same processes
            run.engine.close()
            raise
        run.saver.wait()
        if run.done:
            run.finish()
        run.engine.close()


class Run:
    def __init__(self, job: Job, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self.job, self.config, self._stop_requested = job, job.config, stop_requested
        resumed = checkpoints.latest(job.folder / "checkpoints")
        snapshot, state, faults = resumed or (starting_snapshot(job), {}, [])
        dtype = choose_dtype(job.config.precision, ranks.device())
        self.totals, self._best = Totals(**state.get("totals", {})), state.get("best") or {}
        self.manager = GateManager(
            job.config.sen, GateState(**state.get("gates", {})), job.config.seed, memory_check(job, dtype)
        )
        self.objective = _objective(job, snapshot.step, state.get("objective", {}))
        self.engine = Engine(snapshot, job.config, dtype, job.optimizer)
        reader = job.reader("train", job.repeats, all_cases=job.task == "pretrain")
        self._batches = batches(
            job, reader, range(snapshot.step, job.steps), dtype
        )  # read ahead of barriers too
        self.monitor = None
        if isinstance(self.objective, SelfSupervised):
            self.monitor = monitor_of(job, self.objective, lambda: self.engine, state.get("guard", {}))
        self.validation = self.monitor or held_out(job, "val")
        self.saver = checkpoints.Saver(job.folder / "checkpoints", job.config.run.keep)
        self.tracker = Tracker(job, active=ranks.rank() == 0)
        self.metrics, self.edits = (
            Journal(job.folder / name, snapshot.step, writes=ranks.rank() == 0, copy_to=self.tracker.add)
            for name in ("metrics.jsonl", "edits.jsonl")
        )
        self._notice = " ".join([*faults, f"Resumed from step {snapshot.step} instead."]) if faults else ""
        self._record: dict[str, Any] = {}  # the latest step's line
        self._recent_skips = deque[bool](maxlen=SKIP_WINDOW)
        self.stopping = self.checkpoint_due = False
        self.totals.startup_seconds = time.time() - job.started
        self._clock = self._checkpointed = time.monotonic()

    @property
    def done(self) -> bool:
        return self.engine.step == self.job.steps or bool(self.monitor and self.monitor.state.collapsed)

    def take_steps(self, until: int) -> None:
        """Returns sooner when a checkpoint is due."""
        job, engine = self.job, self.engine
        flops, norms = job.step_flops(engine.architecture), []
        for batch in itertools.islice(self._batches, until - engine.step):
            pieces = (tensor.tensor_split(self.config.train.accumulation) for tensor in batch.values())
            parts = [dict(zip(batch, tensors, strict=True)) for tensors in zip(*pieces, strict=True)]
            rate = job.learning_rate(engine.step)
            loss = engine.train_step(parts, job.batch_size, rate, self.objective)
            self.totals.train_flops += flops
            norms.append(engine.gradient_norm)
            logged = engine.step % self.config.train.log_every == 0
            if logged or engine.step % PULSE_STEPS == 0 or engine.step == until:
                own_loss, *latest = torch.stack([loss.float(), *norms]).tolist()
                self._record = {
                    "step": engine.step,
                    "loss": self._pulse(own_loss, until),
                    "learning_rate": rate,
                }
                self._note_gradients(latest)
                norms.clear()
                if logged and engine.step < until:  # at `until`, validation completes the line
                    self._log({})
                if self.checkpoint_due:
                    return

    def _note_gradients(self, norms: list[float]) -> None:
        skips = [not math.isfinite(norm) for norm in norms]
        self._recent_skips += skips
        self.totals.skipped_steps += sum(skips)
        self._record["gradient_norm"] = None if skips[-1] else norms[-1]
        self._record["skipped_steps"] = self.totals.skipped_steps
        if (count := sum(self._recent_skips)) >= min(MOST_SKIPS, self.job.steps):
            self._diverge(
                f"The gradient was not finite in {count} of the last {len(self._recent_skips)} steps"
            )

    def _pulse(self, own_loss: float, until: int) -> float:
        """Pool the loss, and with it what only some ranks may know."""
        # A checkpoint waits a while for a validation, which tells whether it is the best.
        patience = self.config.run.checkpoint_seconds * (1 if self.engine.step == until else 2)
        late = time.monotonic() - self._checkpointed >= patience
        own = [own_loss, self._stop_requested(), late, self.saver.busy]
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
        self._log(self.objective.logged)
        if self.monitor:
            self._guard(self.monitor.shortfall(scores))
        return loss

    def _guard(self, shortfall: float | None) -> None:
        """Pretraining ends with its best checkpoint, so each new best is saved, and so is a collapse."""
        if shortfall is not None and (not self._best or shortfall <= self._best["shortfall"]):
            self._best = {"step": self.engine.step, "shortfall": shortfall}
        self.checkpoint_due |= self.done or self._best.get("step") == self.engine.step

    def plan_edits(self, loss: float) -> list[Edit]:
        """At a plateau, reduce the utilities over the ranks and make one plan for all of them."""
        engine = self.engine
        if not (self.manager.due(loss) and self.job.may_edit(engine.step)) or self.done:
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
        if not self.monitor and loss is not None and (not self._best or loss < self._best["val_loss"]):
            self._best = {"step": snapshot.step, "val_loss": loss}
        state = {"totals": dataclasses.asdict(self.totals), "gates": dataclasses.asdict(self.manager.state)}
        state |= {"guard": dataclasses.asdict(self.monitor.state)} if self.monitor else {}
        self.saver.begin(snapshot, state | {"objective": self.objective.state, "best": self._best})
        if edits:
            self._rebuild(snapshot, self.engine.dtype)
        self._checkpointed = time.monotonic()
        self.totals.barrier_seconds += self._checkpointed - began

    def finish(self) -> None:
        self._count_time()
        if self.monitor:
            self.tracker.conclude(self._finish_pretraining(self.monitor))
            return
        if self.engine.dtype != torch.float32:  # the band must fit the scores that predict will give
            self._rebuild(checkpoints.spread(self.engine.snapshot()), torch.float32)
        self.tracker.conclude(write_results(self.job, self.engine, self.totals, self._census))

    def _census(self) -> dict[str, Any]:
        self._utilities()
        return self.manager.census(self.engine.architecture)

    def _finish_pretraining(self, monitor: Monitor) -> dict[str, Any]:
        steps, layers = self.engine.step, self.manager.census(self.engine.architecture)
        if not self._best:
            raise Diverged(
                "The features collapsed at once. Try a lower train.learning_rate or more ssl.repulsion."
            )
        self._rebuild(self.saver.load(self._best["step"]), torch.float32)
        return write_pretrained(self.job, self.engine, monitor, self.totals, layers, steps)

    def close(self) -> None:
        self._batches = iter(())  # which ends its thread, and frees its cache
        self.saver.close()
        self.tracker.close()

    def _utilities(self) -> dict[str, Utilities]:
        sen = self.config.sen
        utilities = self.validation.utilities(self.engine.model, sen.utility_samples, sen.lambda_bg)
        self.manager.record(self.engine.architecture, utilities)
        return utilities

    def _rebuild(self, snapshot: Snapshot, dtype: torch.dtype) -> None:
        self.engine.close()
        self.engine = Engine(snapshot, self.config, dtype, self.job.optimizer)

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.totals.train_seconds += self._clock - before

    def _finite(self, value: float) -> float:
        if not math.isfinite(value):
            self._diverge(f"The loss is not finite at step {self.engine.step}")
        return value

    def _diverge(self, cause: str) -> None:
        self.saver.wait()  # all ranks are here, so the last good checkpoint can be completed
        raise FloatingPointError(cause)


def _objective(job: Job, step: int, state: dict[str, list[float]]) -> Objective:
    if job.task == "pretrain":
        return self_supervised(job, step, state)
    if job.config.loss.kind == "band":
        return BandLoss(job.config, job.prior_shift, job.class_shares, state)
    return Supervised(job.prior_shift, job.config.loss.regions)
