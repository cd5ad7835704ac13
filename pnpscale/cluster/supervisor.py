"""Ray Train replaces lost workers and takes on more. This adds what it lacks, each with its test."""

import contextlib
import time
import uuid
from functools import partial

import ray.train
from ray.train.collective import barrier, broadcast_from_rank_zero

from pnpscale.cluster.local import private_scratch
from pnpscale.cluster.preflight import check_nodes
from pnpscale.cluster.signals import Signals
from pnpscale.cluster.spread import RayWorkers
from pnpscale.cluster.supply import advice, require_capacity, usable, worker_resource
from pnpscale.cluster.workers import MAX_THREADS, Event, WorkersLost, report, run_on_workers
from pnpscale.config.cluster import SpreadConfig
from pnpscale.data.reader import check_shards
from pnpscale.run.job import Job
from pnpscale.run.progress import Display
from pnpscale.system import lease as leases
from pnpscale.system import ranks
from pnpscale.system.cores import usable_cores
from pnpscale.system.errors import UserError

LOOK_SECONDS = 2


class _Signalled(Exception):
    """Leaves a wait during which there is nothing to save."""


class Supervisor:
    def __init__(self, job: Job, lease: leases.Lease, display: Display, signals: Signals) -> None:
        self._job, self._lease, self._display, self._signals = job, lease, display, signals
        self._resource, self._cluster = worker_resource(job.config.device), job.config.cluster
        self._least = self._cluster.min_workers or job.config.workers
        self._workers, self._checked = 0, set[str]()  # how many are running, and the nodes found ready
        self._since = self._looked = time.monotonic()  # when the last workers were lost
        self._told_of_wait = False

    def run(self) -> None:
        job, most, retries = self._job, self._job.config.workers, self._cluster.retries
        if job.folds and self._resource == "CPU" and private_scratch():  # small models do best on a core each
            self._least = most = min(max(most, usable_cores()), len(job.folds))
        require_capacity(job.config, self._resource)
        with contextlib.suppress(_Signalled):
            self._check_nodes()
            self._encode_ahead()
            while not (job.finished or self._signals.caught):
                furthest, work = self._display.furthest, partial(_train, job, self._lease.new_term())
                workers = most if self._least == most else (self._least, most)
                try:
                    run_on_workers(
                        work,
                        workers,
                        self._resource == "GPU",
                        retries=retries,
                        apart=bool(job.folds),
                        watch=self._watch,
                    )
                except (WorkersLost, OSError) as error:
                    # Ray counts the failures of a whole run, which days on spot nodes would use up.
                    if not (retries and self._display.furthest > furthest):
                        raise self._given_up(error) from None
        self._display.update()

    def _encode_ahead(self) -> None:
        """One machine's workers share their cache anyway, and a GPU needs none."""
        if self._resource == "CPU" and not private_scratch() and self._job.start.inputs.preprocessing.encoder:
            from pnpscale.engine.token_cache import encode_ahead

            workers = RayWorkers(SpreadConfig(cluster=self._cluster), "cpu", is_connected=True)
            for _ in encode_ahead(self._job, workers):
                self._lease.check()
                if self._signals.caught:
                    raise _Signalled

    def _given_up(self, error: Exception) -> UserError:
        folder, retries = self._job.folder, self._cluster.retries
        return UserError(
            f"{error}, and cluster.retries={retries} is used up; see {folder / 'train.log'}. "
            f"Add run.dir={folder} to resume, and raise train.accumulation if memory was short."
        )

    def _watch(self, events: list[Event]) -> None:
        most = self._job.config.workers
        for event in events:
            if "lost" in event:
                self._workers, self._since = 0, time.monotonic()
                self._display.say(
                    f"{event['lost']}." + " Resuming from the last checkpoint." * bool(self._cluster.retries)
                )
            elif "workers" in event:
                self._workers = event["workers"]
                if not private_scratch():
                    self._display.say(f"Starting {self._workers} of {most} workers, on {self._resource}s.")
        self._lease.check()
        self._display.poll()
        # Ray's own answer to a signal is to kill the workers, which would lose their latest steps.
        if self._signals.caught and not self._workers:
            raise _Signalled
        if self._signals.caught and not self._lease.stopping:
            self._lease.request_stop()
            self._display.say("Saving a checkpoint, to stop. Ctrl-C again stops at once.")
        if self._workers < most and not private_scratch() and time.monotonic() - self._looked > LOOK_SECONDS:
            self._looked = time.monotonic()
            self._check_nodes()
            self._check_patience()

    def _check_nodes(self) -> None:
        if not private_scratch():
            data = self._job.dataset
            self._checked |= check_nodes(
                self._job.folder,
                data.root,
                partial(check_shards, data),
                self._resource,
                self._lease.check,
                self._checked,
            )

    def _check_patience(self) -> None:
        """Ray would wait for ever."""
        patience = self._cluster.patience
        if self._workers or (free := usable(self._resource)) >= self._least:
            return
        shortage = f"{free} of the {self._least} {self._resource}s that the run needs are free"
        if time.monotonic() - self._since > patience:
            raise UserError(
                f"After {patience:g} s, {shortage}. {advice(self._resource)} "
                "To wait longer, raise cluster.wait_seconds."
            )
        if not self._told_of_wait:
            self._told_of_wait = True
            self._display.say(f"Waiting up to {patience:g} s for workers: {shortage}.")


def _train(job: Job, term: str) -> None:
    import torch

    from pnpscale.engine.loop import train, train_folds

    context, seconds = ray.train.get_context(), job.config.cluster.lease_seconds
    rank, attempt = context.get_world_rank(), broadcast_from_rank_zero(uuid.uuid4().hex)
    replaces = broadcast_from_rank_zero(rank == 0 and leases.begin_attempt(job.folder, term, attempt))
    # One rank is enough to stop its group. It must be quick: by default `ray job stop` kills after 3 s.
    stop_requested = leases.follow(
        job.folder, term, seconds, 0.25 if ranks.rank() == 0 else seconds / leases.RENEWALS, attempt
    )
    if replaces and not private_scratch():  # a node that Ray has lost may still run, and reach the storage
        time.sleep(seconds * leases.WORKERS_SHARE)
    if not job.folds:
        train(job, stop_requested, report)
        return
    train_folds(job.folds[rank :: context.get_world_size()], stop_requested)
    barrier()
    if rank == 0:  # which joins them, on the cores that the others have left
        torch.set_num_threads(min(torch.get_num_threads() * context.get_local_world_size(), MAX_THREADS))
        train(job, stop_requested)
    report({"folds": len(job.folds)}, job.folder / "model" if rank == 0 and job.finished else None)
