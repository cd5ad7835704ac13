"""Keep a job's workers running to its end: replace lost ones, take on more, and stop on a signal."""

import contextlib
import time
import traceback
from collections.abc import Iterator
from functools import partial

from pnpscale import lease as leases
from pnpscale.cluster.local import private_scratch
from pnpscale.cluster.preflight import check_nodes
from pnpscale.cluster.signals import Signals
from pnpscale.cluster.supply import Places, require_capacity, wait_for_workers, worker_resource
from pnpscale.cluster.workers import WorkersLost, run_on_workers
from pnpscale.errors import UserError
from pnpscale.job import Job
from pnpscale.report.progress import Display

GATHER_SECONDS = 60  # nodes arrive one by one, and each change of the worker count costs a restart


class _Signalled(Exception):
    """Leaves a wait during which there is nothing to save."""


class Supervisor:
    def __init__(self, job: Job, lease: leases.Lease, display: Display, signals: Signals) -> None:
        self._job, self._lease, self._display, self._signals = job, lease, display, signals
        self._resource = worker_resource(job.config.device)
        self._strays_gone = 0.0  # when the workers of an earlier attempt can no longer be writing

    def run(self) -> None:
        require_capacity(self._job.config, self._resource)
        failures, furthest = 0, 0
        with contextlib.suppress(_Signalled):
            while not (self._job.finished or self._signals.caught):
                try:
                    self._attempt()
                except (WorkersLost, OSError) as error:
                    traceback.print_exception(error)  # into train.log
                    self._display.update()
                    failures = 1 if self._display.furthest > furthest else failures + 1
                    furthest = self._display.furthest
                    self._recover(error, failures)
        self._display.update()

    def _attempt(self) -> None:
        job, term = self._job, self._lease.new_term()
        workers = wait_for_workers(job.config, self._resource, self._display.say, self._while_idle)
        if not private_scratch():
            check_nodes(job, self._resource, self._while_idle)
            while time.monotonic() < self._strays_gone:
                self._while_idle()
                time.sleep(0.2)
        if workers < job.config.workers or not private_scratch():
            self._display.say(f"Starting {workers} of {job.config.workers} workers, on {self._resource}s.")
        with contextlib.ExitStack() as stack:
            watch = self._watch(job.config.workers - workers, stack)
            run_on_workers(
                partial(_train, job, term), workers, self._resource == "GPU", while_waiting=watch.__next__
            )

    def _watch(self, missing: int, stack: contextlib.ExitStack) -> Iterator[None]:
        """What to do between polls of running workers. Ends by asking them to save and return."""
        self._display.update()
        records, more, first_offer = self._display.records, None, None
        while not self._signals.caught:
            # Any earlier, this request could take the places of the workers that are starting.
            if missing and not more and self._display.records > records:
                more = stack.enter_context(Places(missing, self._resource))
            if more and (offered := more.granted()):
                first_offer = first_offer or time.monotonic()
                if offered == missing or time.monotonic() - first_offer > GATHER_SECONDS:
                    break
            self._while_running()
            yield
        self._lease.request_stop()
        reason = "stop. Ctrl-C again stops at once" if self._signals.caught else "take on more workers"
        self._display.say(f"Saving a checkpoint, to {reason}.")
        while True:
            self._while_running()
            yield

    def _recover(self, error: Exception, failures: int) -> None:
        cluster, folder = self._job.config.cluster, self._job.folder
        self._while_idle()
        if failures > cluster.retries:
            raise UserError(
                f"{error}, and cluster.retries={cluster.retries} is used up; see {folder / 'train.log'}. "
                f"Add run.dir={folder} to resume, and raise train.accumulation if memory was short."
            )
        self._display.say(f"{error}. Resuming from the last checkpoint.")
        # A node that Ray has lost may still be running, and reach the storage.
        self._strays_gone = time.monotonic() + cluster.lease_seconds * leases.WORKERS_SHARE

    def _while_running(self) -> None:
        self._lease.check()
        self._display.poll()

    def _while_idle(self) -> None:
        self._lease.check()
        if self._signals.caught:
            raise _Signalled


def _train(job: Job, term: str) -> None:
    from pnpscale import ranks
    from pnpscale.engine.loop import train

    seconds = job.config.cluster.lease_seconds
    # One rank is enough to stop all. It must be quick: by default `ray job stop` kills after 3 s.
    poll_seconds = 0.25 if ranks.rank() == 0 else seconds / leases.RENEWALS
    train(job, leases.follow(job.folder, term, seconds, poll_seconds))
