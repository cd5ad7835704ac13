"""Ray Tune over Ray Train: each of Tune's trials drives one group of workers."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from upath import UPath

from pnpscale.cluster.background import in_background
from pnpscale.cluster.local import private_scratch, restore_home
from pnpscale.cluster.workers import POLL_SECONDS, Event, WorkersLost, report, run_on_workers
from pnpscale.studies.search import RUNGS, Search, may_be_stopped
from pnpscale.studies.trials import Trial
from pnpscale.system import lease as leases
from pnpscale.system import ranks
from pnpscale.system.errors import Diverged, UserError
from pnpscale.system.journal import Follower


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials on groups of workers."""

    folder: UPath
    term: str
    resource: str
    slots: int  # trials at once

    def train(self, trials: list[Trial], watch: Callable[[list[Event]], None]) -> None:
        """One after another in the same workers. A trial that ends them has failed."""
        restore_home()
        config = trials[0].base.config
        while (left := _pending(trials)) and leases.is_current(self.folder, self.term):
            try:
                work, use_gpu = partial(_train_each, left, self.folder, self.term), self.resource == "GPU"
                run_on_workers(
                    work, config.workers, use_gpu, retries=config.cluster.retries, threads=1, watch=watch
                )
            except (WorkersLost, OSError, UserError) as error:
                if left[0].status == "pending" or (
                    left := _pending(left) if isinstance(error, UserError) else []
                ):
                    left[0].end("failed", error)


def run_trials(trials: list[Trial], runner: TrialRunner, while_waiting: Callable[[], None]) -> None:
    """Starting workers takes longer than a short run, so each slot takes an even share of the runs."""
    shares: list[list[Trial]] = [[] for _ in range(runner.slots)]
    loads = [0.0] * runner.slots
    for trial in sorted(_pending(trials), key=lambda trial: -trial.expected_seconds(runner.resource)):
        lightest = loads.index(min(loads))
        shares[lightest].append(trial)
        loads[lightest] += trial.expected_seconds(runner.resource)
    if used := [slot for slot, share in enumerate(shares) if share]:
        space = {"slot": tune.grid_search(used)}
        _fit(
            lambda point: runner.train(shares[point["slot"]], _pass_on),
            space,
            tune.TuneConfig(max_concurrent_trials=runner.slots),
            while_waiting,
        )


def _pass_on(events: list[Event]) -> None:
    for event in filter(lambda event: "step" in event, events):
        tune.report(event)


def run_search(search: Search, runner: TrialRunner, while_waiting: Callable[[], None]) -> None:
    from optuna.samplers import TPESampler
    from ray.tune.search import Searcher
    from ray.tune.search.optuna import OptunaSearch

    earlier, unfinished = search.trials, _pending(search.trials)
    count = len(unfinished) + max(search.settings.trials - len(earlier), 0)

    class Numbered(OptunaSearch):
        """Gives each point its folder, and stops suggesting when the study is to stop."""

        def suggest(self, trial_id: str) -> Any:
            if not leases.is_current(runner.folder, runner.term):
                return Searcher.FINISHED
            point: Any = super().suggest(trial_id)
            trial = unfinished.pop(0) if unfinished else search.add(point)
            return point | {"arm": trial.arm}

        def save(self, _: str) -> None:
            """`points.json` is the saved state."""

    # A resume must not draw the same first points again.
    sampler = TPESampler(
        seed=search.base.config.seed + len(earlier), n_startup_trials=max(search.settings.trials // 3, 2)
    )
    space = {key: _domain(values) for key, values in search.space.items()}
    searcher = Numbered(space, "score", "min", [dict(trial.changes) for trial in unfinished], sampler)
    for trial in earlier:
        if trial.status in ("finished", "stopped"):
            searcher.add_evaluated_point(dict(trial.changes), search.score(trial.validations[-1]))
    asha = _GentleAsha(
        "progress", "score", "min", max_t=101, grace_period=RUNGS[0], reduction_factor=RUNGS[1] / RUNGS[0]
    )
    asha.search = search
    config = tune.TuneConfig(
        search_alg=searcher,
        scheduler=asha,
        num_samples=count,
        max_concurrent_trials=runner.slots,
        reuse_actors=True,
    )
    if count:
        _fit(partial(_search_trial, search, runner), {}, config, while_waiting)


class _GentleAsha(ASHAScheduler):
    """Asks a trial's workers to stop. If Tune killed the trial, Ray would keep their resources reserved."""

    search: Search

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if (
            result["may_be_stopped"]
            and super().on_trial_result(controller, trial, result) == TrialScheduler.STOP
        ):
            _trial_at(self.search, trial.config).end("stopped", f"behind the others at {result['progress']}%")
        return TrialScheduler.CONTINUE


def _trial_at(search: Search, point: dict[str, Any]) -> Trial:
    changes = {key: point[key] for key in search.space}
    return Trial(search.base, point["arm"], search.base.config.seed, changes)


def _search_trial(search: Search, runner: TrialRunner, point: dict[str, Any]) -> None:
    restore_home()
    trial = _trial_at(search, point)
    lines = Follower(trial.folder / "metrics.jsonl")

    def pass_on(_: object = None) -> None:
        """From the journal, since ASHA needs every validation."""
        for line in lines.new_records():
            if "sen_loss" in line:
                tune.report(
                    {
                        "score": search.score(line),
                        "progress": 100 * line["step"] // job.steps,
                        "may_be_stopped": may_be_stopped(job, line["step"]),
                    }
                )

    try:
        job = trial.job()
        runner.train([trial], pass_on)
        pass_on()
    except UserError as error:  # a combination that train refuses
        trial.end("failed", error)
    if trial.status not in ("finished", "stopped"):
        tune.report({"score": float("nan"), "progress": 0, "may_be_stopped": False})


def _train_each(trials: list[Trial], study: UPath, term: str) -> None:
    from pnpscale.engine.loop import train

    seconds = trials[0].base.config.cluster.lease_seconds
    stop_requested = leases.follow(study, term, seconds, seconds / leases.RENEWALS)

    def must_stop(trial: Trial) -> bool:
        return stop_requested() or (ranks.rank() == 0 and bool(trial.ending))

    for trial in ranks.gather(_pending(trials))[0]:  # Ray calls this again after a loss
        if any(ranks.gather(stop_requested())):
            return
        job = ranks.gather(trial.job() if ranks.rank() == 0 else None)[0]
        assert job
        try:
            train(job, partial(must_stop, trial), report)
        except Diverged as error:  # on all ranks together, so they can go on to the next
            if ranks.rank() == 0:
                trial.end("diverged", error)


def _fit(
    function: Callable[[Any], None],
    space: dict[str, Any],
    config: tune.TuneConfig,
    while_waiting: Callable[[], None],
) -> None:
    os.environ.update(
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="1", RAY_CHDIR_TO_TRIAL_DIR="0"
    )
    # Drivers stay on this node and hold no CPU. Holding the CPUs that their workers need would deadlock.
    here = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}])

    def drive(point: Any) -> None:
        function(point)

    with tempfile.TemporaryDirectory(dir=private_scratch(), ignore_cleanup_errors=True) as storage:
        run_config = tune.RunConfig("study", storage, verbose=0)
        tuner = tune.Tuner(
            tune.with_resources(drive, here), param_space=space, tune_config=config, run_config=run_config
        )
        fitted = in_background(tuner.fit)
        while not wait([fitted], POLL_SECONDS).done:
            while_waiting()
    if errors := fitted.result().errors:
        raise errors[0]


def _domain(values: list[Any] | tuple[Any, Any]) -> Any:
    if isinstance(values, list):
        return tune.choice(values)
    return (
        tune.lograndint(values[0], values[1] + 1) if isinstance(values[0], int) else tune.loguniform(*values)
    )


def _pending(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.status == "pending"]
