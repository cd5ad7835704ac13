"""The `study` command: plan the trials, run them within the budget, and write what they show."""

import contextlib
import time
from collections import Counter
from functools import partial
from typing import TextIO

from pnpscale.cluster.connection import connected, on_cluster
from pnpscale.cluster.launch import output_to
from pnpscale.cluster.signals import Signals
from pnpscale.config.study import StudyConfig
from pnpscale.data.reader import check_shards
from pnpscale.run.job import Job, run_folder
from pnpscale.studies.claim import Claim
from pnpscale.studies.plan import RECORD, baseline, planned
from pnpscale.studies.search import Search
from pnpscale.studies.trials import Trial, retry_failed, write_trials
from pnpscale.system.errors import UserError
from pnpscale.system.lease import Lease

LOOK_SECONDS = 5


class _Stopped(Exception):
    """Trials were asked to save and stop, so the study cannot go on to its next stage."""


def launch_study(config: StudyConfig) -> None:
    folder = run_folder(config, RECORD)
    if config.run.dry:
        print(planned(config, baseline(config, folder), "GPU" if config.device == "cuda" else "CPU")[1])
        return
    with Lease(folder, config.cluster.lease_seconds, private=not on_cluster(config.cluster)) as lease:
        base = baseline(config, folder)
        retry_failed(folder)
        with (
            output_to(folder / "study.log") as terminal,
            connected(config.cluster, config.workers),
            Signals() as signals,
        ):
            study = _run(config, base, lease, signals, terminal)
    signals.exit_if_caught(base.folder)
    if lease.stopping:
        write_trials(base.folder, study.trials)
        raise UserError(f"The budget is spent. To go on, raise study.hours and add run.dir={base.folder}.")
    base.encoding.discard()
    from pnpscale.studies.report import write_study  # matplotlib is slow to import

    print(write_study(study))


def _run(config: StudyConfig, base: Job, lease: Lease, signals: Signals, terminal: TextIO) -> Claim | Search:
    from pnpscale.cluster import preflight, supply, tune  # they import Ray, which has its settings only now

    resource = supply.worker_resource(config.device)
    supply.require_capacity(config, resource)
    study, cost = planned(config, base, resource)
    slots = max(supply.capacity(resource) // config.workers, 1)
    say = partial(print, file=terminal, flush=True)
    say(f"{cost}\nRunning {slots} at a time, in {base.folder}")
    runner = tune.TrialRunner(base.folder, lease.new_term(), resource, slots)
    if on_cluster(config.cluster):
        preflight.check_nodes(
            base.folder, base.dataset.root, partial(check_shards, base.dataset), resource, lease.check
        )
    ended, seconds, looked = Counter[str](), dict[str, float](), 0.0

    def watch() -> None:
        nonlocal ended, looked
        lease.check()
        if time.monotonic() - looked > LOOK_SECONDS:
            looked = time.monotonic()
            seconds.update({str(trial.folder): trial.seconds for trial in study.trials})
            if (now := Counter(trial.status for trial in study.trials)) != ended:
                ended = now
                say(", ".join(f"{count} {status}" for status, count in sorted(now.items())))
        if signals.caught or sum(seconds.values()) * config.workers > 3600 * config.study.hours:
            lease.request_stop()

    def run_trials(trials: list[Trial]) -> None:
        tune.run_trials(trials, runner, watch)
        if lease.stopping:
            raise _Stopped

    with contextlib.suppress(_Stopped):
        if isinstance(study, Claim):
            study.run(run_trials, say)
        else:
            tune.run_search(study, runner, watch)
    return study
