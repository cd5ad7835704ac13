"""What every rank runs, from a snapshot to the last step."""

import dataclasses
import gc
import math
import time
from functools import partial

import torch

from pnpscale import ranks
from pnpscale.data.batches import training_batches
from pnpscale.data.order import share
from pnpscale.data.reader import SplitReader
from pnpscale.engine import checkpoints
from pnpscale.engine.evaluation import Evaluation
from pnpscale.engine.hardware import choose_dtype
from pnpscale.engine.results import Totals, write_results
from pnpscale.engine.zero import Engine
from pnpscale.errors import UserError
from pnpscale.job import Job
from pnpscale.journal import Journal
from pnpscale.model.operator import normalise
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.sen.edits import Edit, edited
from pnpscale.sen.manager import GateManager, GateState


def train(job: Job) -> None:
    gc.freeze()  # DeepSpeed collects garbage at each rebuild, and would walk all that the imports made
    run = Run(job)
    while run.engine.step < job.steps:
        run.take_steps(min(run.engine.step + job.interval, job.steps))
        loss = run.validate()
        edits = run.plan_edits(loss)
        if edits or run.checkpoint_due():
            run.barrier(edits)
    run.finish()


class Run:
    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.config
        resumed = checkpoints.latest(job.folder / "checkpoints")
        snapshot, state = resumed or (first_snapshot(job.architecture, job.config.seed), {})
        self.totals = Totals(**state.get("totals", {}))
        self.manager = GateManager(job.config.sen, GateState(**state.get("gates", {})), job.config.seed)
        self.engine = Engine(snapshot, job.config, choose_dtype(job.config.precision, ranks.device()))
        self.reader = SplitReader(job.dataset, "train", with_masks=job.task == "segment")
        self.validation = Evaluation(job, "val")
        self.metrics, self.edits = (
            Journal(job.folder / name, snapshot.step, writes=ranks.rank() == 0)
            for name in ("metrics.jsonl", "edits.jsonl")
        )
        self.totals.startup_seconds = time.time() - job.started
        self._clock = self._checkpointed = time.monotonic()

    def take_steps(self, until: int) -> None:
        job, engine, steps = self.job, self.engine, range(self.engine.step, until)
        batches = training_batches(
            self.reader,
            steps,
            batch_size=job.batch_size,
            seed=self.config.seed,
            slots=share(job.batch_size, ranks.rank(), ranks.count()),
            augmentation=self.config.augment,
            size=engine.architecture.size,
            device=ranks.device(),
        )
        for images, labels in batches:
            tensors = normalise(images, job.dataset.preprocessing), labels
            parts = list(
                zip(*(tensor.tensor_split(self.config.train.accumulation) for tensor in tensors), strict=True)
            )
            rate = job.learning_rate(engine.step)
            loss = engine.train_step(parts, job.batch_size, rate)
            if engine.step % self.config.train.log_every == 0 or engine.step == until:
                record = {
                    "step": engine.step,
                    "loss": self._finite(ranks.total(loss).item()),
                    "learning_rate": rate,
                }
                if engine.step < until:
                    self.metrics.add(record)
        self._last_record = record  # validation completes the line
        self.totals.train_flops += len(steps) * job.batch_size * engine.architecture.training_flops

    def validate(self) -> float:
        scores = self.validation.score(self.engine)
        loss = self._finite(scores.watched_loss)
        metrics = {f"val_{name}": value for name, value in scores.metrics.items()}
        size = self.engine.architecture.parameters
        self.metrics.add(self._last_record | metrics | {"sen_loss": loss, "parameters": size})
        return loss

    def plan_edits(self, loss: float) -> list[Edit]:
        """At a plateau, reduce the utilities over the ranks and make one plan for all of them."""
        engine = self.engine
        if not (self.manager.due(loss) and self.job.may_edit(engine.step)):
            return []
        began = time.monotonic()
        utilities = self.validation.utilities(engine)
        self.manager.record(engine.architecture, utilities)
        plan = self.manager.plan(
            engine.architecture, loss, utilities, partial(self.validation.loss_without, engine)
        )
        ranks.require_agreement(plan, "the edits to make")
        self.edits.add(*({"step": engine.step, **dataclasses.asdict(edit)} for edit in plan))
        self.edits.flush()
        self.totals.planning_seconds += time.monotonic() - began
        return [edit for edit in plan if edit.action != "skip"]

    def checkpoint_due(self) -> bool:
        late = time.monotonic() - self._checkpointed >= self.config.run.checkpoint_seconds
        return any(ranks.gather(late)) or self.engine.step == self.job.steps

    def barrier(self, edits: list[Edit]) -> None:
        """Edit the snapshot, commit it as a checkpoint, and rebuild the engine in the same processes."""
        began = time.monotonic()
        snapshot = checkpoints.spread(edited(self.engine.snapshot(), edits, self.config.seed))
        self.metrics.flush()
        self._count_time()
        state = {"totals": dataclasses.asdict(self.totals), "gates": dataclasses.asdict(self.manager.state)}
        checkpoints.commit(self.job.folder / "checkpoints", snapshot, state)
        if edits:
            self._rebuild(snapshot, self.engine.dtype)
        self._checkpointed = time.monotonic()
        self.totals.barrier_seconds += self._checkpointed - began

    def finish(self) -> None:
        self._count_time()
        if self.engine.dtype != torch.float32:  # the band must fit the scores that predict will give
            self._rebuild(checkpoints.spread(self.engine.snapshot()), torch.float32)
        self.manager.record(self.engine.architecture, self.validation.utilities(self.engine))
        write_results(self.job, self.engine, self.totals, self.manager.census(self.engine.architecture))
        self.engine.close()

    def _rebuild(self, snapshot: Snapshot, dtype: torch.dtype) -> None:
        self.engine.close()
        self.engine = Engine(snapshot, self.config, dtype)

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.totals.train_seconds += self._clock - before

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise UserError(
                f"The loss is {loss} at step {self.engine.step}. Try a lower train.learning_rate."
            )
        return loss
