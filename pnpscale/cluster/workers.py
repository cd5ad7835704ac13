"""Run a function on Ray Train workers that have joined one process group."""

import json
import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.config import FailureConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import RayTrainError
from upath import UPath

from pnpscale.cluster.background import in_background
from pnpscale.cluster.local import private_scratch, restore_home
from pnpscale.system.cores import usable_cores
from pnpscale.system.errors import NotConnected, Unreachable, UserError
from pnpscale.system.journal import Follower
from pnpscale.system.storage import locate, write_json

POLL_SECONDS = 0.2
MAX_THREADS = 16  # per worker; more only add synchronisation to steps of this size


GROW_SECONDS = 30  # between looks for more workers: nodes arrive one by one, and each change costs a restart
Event = dict[str, Any]  # what rank 0 has reported, or that workers were `lost`


class WorkersLost(Exception):
    """A worker's process or node has gone, through no exception of its own."""


def run_on_workers[Value](
    function: Callable[[], Value],
    workers: int | tuple[int, int],
    use_gpu: bool,
    *,
    retries: int = 0,
    threads: int | None = None,
    apart: bool = False,
    watch: Callable[[list[Event]], None] = lambda _: None,
) -> Value:
    """Rank 0's result, which must hold no tensor. Raises a worker's own exception, or WorkersLost.

    Each worker takes a GPU or a CPU, and by default an equal share of its node's cores as threads.
    Workers that are `apart` each form a process group of their own.
    """
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.5"
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # a process that waits for notices nobody sends
    # Only Train's controller, which runs on this node, uses the folder.
    with tempfile.TemporaryDirectory(dir=private_scratch(), ignore_cleanup_errors=True) as storage:
        failures: Any = FailureConfig(max_failures=retries)
        events = Path(storage, "events.jsonl")
        relay: Any = _Relay(events)
        trainer = DataParallelTrainer(
            partial(_work, function, threads, use_gpu, apart),
            backend_config=_OwnRendezvous(),
            scaling_config=ScalingConfig(
                num_workers=workers, use_gpu=use_gpu, elastic_resize_monitor_interval_s=GROW_SECONDS
            ),
            run_config=ray.train.RunConfig("pnpscale", storage, failure_config=failures, callbacks=[relay]),
        )
        # In the main thread, Ray would take over Ctrl-C and exit with status 0.
        fitted: Future[Any] = in_background(trainer.fit)
        follower, done = Follower(locate(events)), False
        while not done:
            done = bool(wait([fitted], POLL_SECONDS).done)
            watch(follower.new_records())
    try:
        return fitted.result().return_value
    except ray.train.WorkerGroupError as error:
        raise _cause(error.worker_failures) from None
    except ray.train.ControllerError as error:
        raise error.controller_failure from None
    except ray.exceptions.RayActorError:
        raise UserError("Ray Train's controller was killed. Run the same command to resume.") from None


def report(metrics: dict[str, Any], saved: UPath | None = None) -> None:
    """Called on all workers. Checkpoints go straight to run.dir, so Ray gets one that points there."""
    pointer = None
    if saved:
        metrics, storage = metrics | {"checkpoint": str(saved)}, ray.train.get_context().get_storage()
        pointer = ray.train.Checkpoint(
            f"{storage.experiment_fs_path}/{saved.name}", storage.storage_filesystem
        )
    ray.train.report(metrics, pointer, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)


@dataclass
class _Relay(ray.train.UserCallback):
    """Runs in Train's controller, and tells the command what happens."""

    events: Path

    def after_report(self, run_context: Any, metrics: list[Event], checkpoint: Any) -> None:
        if checkpoint:
            write_json(locate(checkpoint.path) / "pointer.json", {"uri": metrics[0]["checkpoint"]})
        self._tell(metrics[0])

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        cause = _cause(worker_exceptions)
        if not isinstance(cause, WorkersLost | OSError | Unreachable):
            raise cause  # Ray retries any failure of a worker, but not one of a callback
        self._tell({"lost": str(cause)})

    def _tell(self, event: Event) -> None:
        with self.events.open("a") as file:
            print(json.dumps(event), file=file)


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its peers' GPUs to copy between them directly


@dataclass
class _OwnRendezvous(BackendConfig):
    """Ray's torch backend always meets through a TCP store, which listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def _work[Value](function: Callable[[], Value], threads: int | None, use_gpu: bool, apart: bool) -> Value:
    restore_home()
    context, gpu = ray.train.get_context(), None
    report({"workers": context.get_world_size()})
    from pnpscale.engine.process import joined  # imports torch, which Train's controller does without

    if use_gpu:
        from ray.train.torch import get_device

        gpu = get_device().index
    threads = threads or min(max(_cores() // context.get_local_world_size(), 1), MAX_THREADS)
    rank = context.get_world_rank()
    with tempfile.TemporaryDirectory(dir=private_scratch(), ignore_cleanup_errors=True) as folder:
        place, at, size = (
            (f"file://{folder}/alone", 0, 1) if apart else (_rendezvous(rank), rank, context.get_world_size())
        )
        with joined(place, at, size, threads, gpu):
            return function()


def _cores() -> int:
    """A container sees all of its host's cores, but Ray knows its quota."""
    here = ray.get_runtime_context().get_node_id()
    quota = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    return min(usable_cores(), int(quota))


def _rendezvous(rank: int) -> str:
    if scratch := private_scratch():
        return broadcast_from_rank_zero(f"file://{scratch}/rendezvous-{uuid.uuid4().hex}")
    address = ray.util.get_node_ip_address()
    # Left alone, gloo takes the host name's address, which is often a loopback one.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(known.address == address for known in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    return broadcast_from_rank_zero(_free_endpoint(address) if rank == 0 else None)


def _free_endpoint(address: str) -> str:
    is_v6 = ":" in address
    with socket.create_server((address, 0), family=socket.AF_INET6 if is_v6 else socket.AF_INET) as probe:
        return f"tcp://{f'[{address}]' if is_v6 else address}:{probe.getsockname()[1]}"


def _cause(by_rank: dict[int, Exception]) -> Exception:
    """The failure that came first. The other workers stay blocked in a collective, or fail because of it."""
    failures = list(by_rank.values())
    killed = any(isinstance(failure, RayTrainError) for failure in failures)
    for failure in failures:
        if isinstance(failure, UserError) and not (killed and isinstance(failure, NotConnected)):
            return failure
    if killed:
        return WorkersLost("A worker was killed or lost its node")
    if broken := [str(failure).strip() for failure in failures if _is_from_a_peer(failure)]:
        return WorkersLost(f"A worker was killed or lost its node, or the network failed ({broken[0]})")
    return failures[0]


def _is_from_a_peer(failure: Exception) -> bool:
    """The survivors of a lost node notice before Ray does. gloo's errors have no class of their own."""
    from_gloo = isinstance(failure, RuntimeError) and "gloo/transport" in str(failure)
    return from_gloo or type(failure).__name__ in ("DistBackendError", "DistNetworkError", "DistStoreError")
