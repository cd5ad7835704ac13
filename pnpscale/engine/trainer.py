"""The state of a run on one rank, and each thing that the loop does with it."""

import dataclasses
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pnpscale.engine import checkpoints
from pnpscale.engine.feed import batches, starting_snapshot
from pnpscale.engine.hardware import compiles, memory_check
from pnpscale.engine.results import Totals, held_out, whole_weights, write_results
from pnpscale.engine.tracking import Tracker
from pnpscale.engine.zero import Engine
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.monitor import Monitor
from pnpscale.model.snapshot import Snapshot
from pnpscale.run.job import Job
from pnpscale.sen.edits import Edit, edited
from pnpscale.sen.manager import GateManager, GateState
from pnpscale.sen.utility import Utilities
from pnpscale.system import ranks
from pnpscale.system.devices import choose_dtype
from pnpscale.system.journal import Journal

PULSE_STEPS = 10  # between the moments at which the ranks compare notes
MOST_SKIPS, SKIP_WINDOW = 20, 200  # so many skipped steps among so many stop the run


class Trainer:
    def __init__(self, job: Job, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self.job, self.config, self._stop_requested = job, job.config, stop_requested
        resumed = checkpoints.latest(job.folder / "checkpoints")
        snapshot, state, faults = resumed or (starting_snapshot(job), {}, [])
        dtype = choose_dtype(job.config.precision, ranks.device())
        job.encoding.start(ranks.device(), dtype)
        self.totals = Totals(**state.get("totals", {}))
        sen = dataclasses.replace(job.config.sen, max_flops=job.start.budgets[1])
        self.manager = GateManager(
            sen, GateState(**state.get("gates", {})), job.config.seed, memory_check(job, dtype)
        )
        steps = range(snapshot.step, job.steps)
        self.objective = job.task.objective(
            job.config, job.counts, steps, job.batch_size, state.get("objective", {})
        )
        self.engine = Engine(snapshot, job.config, dtype, job.optimizer, compiles(job))
        reader = job.training_reader()
        self._batches = batches(job, reader, steps, dtype)  # read ahead of barriers too
        self.validation = self._validation(state)
        self.saver = checkpoints.Saver(job.folder / "checkpoints", job.config.run.keep)
        self.tracker = Tracker(job, active=ranks.rank() == 0)
        self.metrics, self.edits = (
            Journal(job.folder / name, snapshot.step, writes=ranks.rank() == 0, copy_to=self.tracker.add)
            for name in ("metrics.jsonl", "edits.jsonl")
        )
        self._notice = " ".join([*faults, f"Resumed from step {snapshot.step} instead."]) if faults else ""
        self.record: dict[str, Any] = {}  # the latest step's line
        self._recent_skips = deque[bool](maxlen=SKIP_WINDOW)
        self.stopping = self.checkpoint_due = False
        self.totals.startup_seconds = time.time() - job.started
        self._clock = self._checkpointed = time.monotonic()

    @property
    def done(self) -> bool:
        return self.engine.step == self.job.steps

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
                self.record = {
                    "step": engine.step,
                    "loss": self._pulse(own_loss),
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
        self.record["gradient_norm"] = None if skips[-1] else norms[-1]
        self.record["skipped_steps"] = self.totals.skipped_steps
        if (count := sum(self._recent_skips)) >= min(MOST_SKIPS, self.job.steps):
            self._diverge(
                f"The gradient was not finite in {count} of the last {len(self._recent_skips)} steps"
            )

    def _pulse(self, own_loss: float) -> float:
        """Pool the loss, and with it what only some ranks may know."""
        late = time.monotonic() - self._checkpointed >= self.config.run.checkpoint_seconds
        own = [own_loss, self._stop_requested(), late, self.saver.busy]
        loss, stop, overdue, busy = ranks.total(torch.tensor(own)).tolist()
        if not busy:
            self.saver.advance()
        self.stopping = bool(stop)
        self.checkpoint_due = bool(stop or (overdue and not busy)) or self.engine.step == self.job.steps
        return self._finite(loss)

    def _log(self, more: dict[str, Any]) -> None:
        self.metrics.add(self.record | more | ({"notice": self._notice} if self._notice else {}))
        self._notice = ""

    def validate(self) -> float:
        scores = self.validation.score(self.engine.model)
        loss = self._finite(scores.watched_loss)
        metrics = {f"val_{name}": value for name, value in scores.metrics.items()}
        size = self.engine.architecture.parameters
        self.record |= metrics | {
            "sen_loss": loss,
            "parameters": size,
            "flops": self.engine.architecture.flops,
            "train_flops": self.totals.train_flops,
        }
        self._log(self.objective.logged)
        return loss

    def plan_edits(self, loss: float) -> list[Edit]:
        """One plan for all ranks: to come down to the budget, or else at a plateau."""
        engine, began = self.engine, time.monotonic()
        due = self.manager.due(loss)
        flops = engine.architecture.flops
        allowed = self.job.flops_allowed(engine.step)
        if flops > allowed:
            plan = self.manager.trim(engine.snapshot(), allowed)
        elif (
            due
            and self.job.may_edit(engine.step)
            and flops <= (self.job.start.budgets[1] or flops)
            and not self.done
        ):
            without = partial(self.validation.loss_without, engine.model)
            plan = self.manager.plan(engine.architecture, loss, self._utilities(), without)
        else:
            return []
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
        self.saver.begin(snapshot, self._state())
        if edits:
            self._rebuild(snapshot, self.engine.dtype)
        self._checkpointed = time.monotonic()
        self.totals.barrier_seconds += self._checkpointed - began

    def finish(self) -> None:
        self._count_time()
        if self.engine.dtype != torch.float32:  # the band must fit the scores that predict will give
            self._rebuild(checkpoints.spread(self.engine.snapshot()), torch.float32)
        self.tracker.conclude(
            write_results(
                self.job, self.engine.model, partial(whole_weights, self.engine), self.totals, self._census
            )
        )

    def _validation(self, state: dict[str, Any]) -> HeldOut | Monitor:
        return held_out(self.job, "val")

    def _state(self) -> dict[str, Any]:
        totals, gates = dataclasses.asdict(self.totals), dataclasses.asdict(self.manager.state)
        return {"totals": totals, "gates": gates, "objective": self.objective.state}

    def _census(self) -> dict[str, Any]:
        self._utilities()
        return self.manager.census(self.engine.architecture)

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
        self.engine = Engine(snapshot, self.config, dtype, self.job.optimizer, compiles(self.job))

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
