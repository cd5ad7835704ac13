"""Ray Train: one worker per rank, each running the engine's loop."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import RayTrainError

from pnpscale.errors import UserError
from pnpscale.job import Job

POLL_SECONDS = 0.25
MAX_THREADS = 16  # per worker; more only add synchronisation to steps of this size


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its peers' GPUs to copy between them directly


@dataclass
class _OwnRendezvous(BackendConfig):
    """Ray's torch backend meets through a TCP store, which listens on every interface. Ours use a file."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _LocalTrainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the cleaner of a shared cluster's resources, which logs a failure each second here."""
        callbacks = super()._create_default_callbacks()
        return [
            callback for callback in callbacks if type(callback).__name__ != "PlacementGroupCleanerCallback"
        ]


def run_workers(job: Job, scratch: Path, cores: int, while_waiting: Callable[[], None]) -> None:
    workers, use_gpu = job.config.workers, _use_gpu(job)
    threads = min(max(cores // workers, 1), MAX_THREADS)
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.5"
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # one process fewer to start, for a cloud feature
    trainer = _LocalTrainer(
        partial(_work, job, scratch / "rendezvous", os.environ["HOME"], threads, use_gpu),
        backend_config=_OwnRendezvous(),
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(name="train", storage_path=str(scratch)),
    )
    # In the main thread, Ray would take over Ctrl-C and exit with status 0.
    fitted = _in_background(trainer.fit)
    while not wait([fitted], POLL_SECONDS).done:
        while_waiting()
    while_waiting()
    try:
        fitted.result()
    except ray.train.WorkerGroupError as error:
        raise _cause(error, job) from None


def _work(job: Job, rendezvous: Path, home: str, threads: int, use_gpu: bool) -> None:
    os.environ["HOME"] = home
    from pnpscale.engine.process import join_and_train

    context = ray.train.get_context()
    gpu = None
    if use_gpu:
        from ray.train.torch import get_device

        gpu = get_device().index
    join_and_train(
        job, f"file://{rendezvous}", context.get_world_rank(), context.get_world_size(), threads, gpu
    )


def _use_gpu(job: Job) -> bool:
    config, gpus = job.config, int(ray.cluster_resources().get("GPU", 0))
    use_gpu = config.device == "cuda" or (config.device == "auto" and gpus > 0)
    if use_gpu and gpus < config.workers:
        raise UserError(
            f"workers={config.workers} needs as many GPUs, and there are {gpus}. Lower it, or set device=cpu."
        )
    return use_gpu


def _in_background(action: Callable[[], object]) -> Future[object]:
    """Unlike an executor's, this thread does not hold up the exit after Ctrl-C."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _cause(error: "ray.train.WorkerGroupError", job: Job) -> BaseException:
    """The worker's own exception. Its peers stay blocked in a collective, or fail only because it died."""
    failures = list(error.worker_failures.values())
    if any(isinstance(failure, RayTrainError) for failure in failures):
        return UserError(
            f"A worker was killed, often for lack of memory; see {job.folder / 'train.log'}. "
            f"Add run.dir={job.folder} to resume, and raise train.accumulation if memory was short."
        )
    failures[0].add_note(f"\n{error}")  # has the worker's traceback
    return failures[0]
