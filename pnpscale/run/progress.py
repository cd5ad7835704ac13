"""The one display of a running job, drawn from its journals."""

import contextlib
import itertools
import time
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pnpscale.evaluation.wording import start_lines
from pnpscale.run.job import Job
from pnpscale.system.errors import UserError
from pnpscale.system.journal import FLUSH_SECONDS, Follower
from pnpscale.system.storage import reporting_outages

# Where the output is no terminal: the lines in a run, and the most seconds between two.
PLAIN_LINES, PLAIN_SECONDS = 10, 60


class Display:
    def __init__(self, job: Job, terminal: TextIO) -> None:
        self._job = job
        self._console = Console(file=terminal, markup=False, highlight=False, soft_wrap=True)
        columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        runs = job.folds or [job]
        self._task = self._bar.add_task("starting workers", total=job.steps * len(runs))
        self._metrics = [Follower(run.folder / "metrics.jsonl") for run in runs]
        self._edits, self._steps = Follower(runs[0].folder / "edits.jsonl"), [0] * len(runs)
        self._latest: dict[str, Any] = {}
        self._lines = self._edited_at = 0
        self._polled, self._printed = 0.0, time.monotonic()
        self.furthest = 0  # the most steps seen, over all folds

    def __enter__(self) -> Self:
        job = self._job
        folds = f"{len(job.folds)} folds, each of " if job.folds else ""
        self._console.print(
            f"{job.task.activity} on {job.dataset.splits['train'].samples:,} samples: "
            f"{folds}{job.steps:,} steps of {job.batch_size}, "
            f"in {job.folder}"
        )
        if encoder := job.start.inputs.preprocessing.encoder:
            self.say(f"Images pass through the frozen {encoder['name']}. The first steps are the slowest.")
        for line in start_lines(job.start.parts):
            self.say(line)
        self._notices = {_notice(record) for record in Follower(job.folder / "metrics.jsonl").new_records()}
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def poll(self) -> None:
        """Update, but no more often than the journals change."""
        if time.monotonic() - self._polled > FLUSH_SECONDS / 2:
            self.update()

    def update(self) -> None:
        # A store that cannot be read just now is no reason to end the run.
        with contextlib.suppress(OSError, UserError), reporting_outages(self._job.folder):
            self._show_metrics()
            self._show_edits()
        self._polled = time.monotonic()

    def _show_metrics(self) -> None:
        for run, record in [
            (run, record) for run, own in enumerate(self._metrics) for record in own.new_records()
        ]:
            self._latest |= record
            self._steps[run] = record["step"]
            self.furthest = max(self.furthest, sum(self._steps))
            if "notice" in record and _notice(record) not in self._notices:
                self._notices.add(_notice(record))
                self.say(f"step {record['step']:>6}  {record['notice']}")
        if self._latest:
            step = sum(self._steps)
            shown = (
                name
                for name in ("loss", "val_loss", "val_auc", "val_dice", "val_probe_auc", "val_effective_rank")
                if self._latest.get(name) is not None
            )
            text = "  ".join(f"{name.replace('_', ' ')} {self._latest[name]:.3f}" for name in shown)
            self._bar.update(self._task, completed=step, description=text)
            lines = step * PLAIN_LINES // (self._job.steps * len(self._steps))
            if self._bar.disable and (
                lines > self._lines or time.monotonic() - self._printed > PLAIN_SECONDS
            ):
                self._lines, self._printed = lines, time.monotonic()
                self._console.print(f"step {step:>6}  {text}")

    def _show_edits(self) -> None:
        new = [edit for edit in self._edits.new_records() if edit["step"] > self._edited_at]
        self._edited_at = new[-1]["step"] if new else self._edited_at
        made = (edit for edit in new if edit["action"] != "skip")
        for (step, action), edits in itertools.groupby(made, lambda edit: (edit["step"], edit["action"])):
            sign = "+" if action == "grow" else "-"
            layers = ", ".join(f"{edit['layer']} {sign}{len(edit['groups'])}" for edit in edits)
            self._console.print(f"step {step:>6}  {action} {layers}")


def _notice(record: dict[str, Any]) -> tuple[int, str | None]:
    """A resume makes the display read the journal again, and each notice is to be shown once."""
    return record["step"], record.get("notice")
