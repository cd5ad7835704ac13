"""What every rank runs, from a snapshot to the last step."""

import contextlib
import gc
import time
from collections.abc import Callable
from typing import Any

from upath import UPath

from pnpscale.engine.failures import explained
from pnpscale.engine.folds import FoldTrainer, join_folds
from pnpscale.engine.pretraining import Pretrainer
from pnpscale.engine.trainer import Trainer
from pnpscale.run.job import Job
from pnpscale.system import ranks
from pnpscale.system.devices import full_precision

REPORT_SECONDS = 2.0  # between reports, since Ray takes only so many
Report = Callable[[dict[str, Any], UPath | None], None]  # metrics, and the latest complete checkpoint


def train(
    job: Job, stop_requested: Callable[[], bool] = lambda: False, report: Report = lambda *_: None
) -> None:
    """Once `stop_requested` is true on any rank, all write a checkpoint and return."""
    if job.folds:
        if train_folds(job.folds, stop_requested):
            join_folds(job)
        return
    gc.freeze()  # DeepSpeed collects garbage at each rebuild, and would walk all that the imports made
    kind = Pretrainer if not job.task.labelled else Trainer if job.fold is None else FoldTrainer
    reported = time.monotonic()
    with explained(job), full_precision(), contextlib.closing(kind(job, stop_requested)) as run:
        try:
            while not (run.done or run.stopping):
                until = job.next_validation(run.engine.step)
                run.take_steps(until)
                edits = run.plan_edits(run.validate()) if run.engine.step == until else []
                if edits or run.checkpoint_due:
                    run.barrier(edits)
                if ranks.gather(time.monotonic() - reported > REPORT_SECONDS)[0]:
                    report(run.record, run.saver.latest)
                    reported = time.monotonic()
        except FloatingPointError:  # on all ranks at once, and a study goes on in the same processes
            run.engine.close()
            raise
        run.saver.wait()
        report(run.record, run.saver.latest)
        if run.done:
            run.finish()
        run.engine.close()


def train_folds(folds: list[Job], stop_requested: Callable[[], bool]) -> bool:
    """One after another. Returns whether all are finished."""
    for fold in folds:
        if not ranks.gather(fold.finished or stop_requested())[0]:
            train(fold, stop_requested)
    return ranks.gather(all(fold.finished for fold in folds))[0]
