"""Run a function on Ray Train workers that have joined one process group."""

import os
import socket
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import psutil
import ray
import ray.train
from ray._private.worker import get_dashboard_url
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.config import FailureConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import RayTrainError

from pnpscale.cluster.local import private_scratch, restore_home
from pnpscale.cores import usable_cores
from pnpscale.errors import NotConnected, UserError

Value = TypeVar("Value")

POLL_SECONDS = 0.2
MAX_THREADS = 16  # per worker; more only add synchronisation to steps of this size


class WorkersLost(Exception):
    """A worker's process or node has gone, through no exception of its own."""


def run_on_workers(
    function: Callable[[], Value],
    workers: int,
    use_gpu: bool,
    *,
    threads: int | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Value:
    """Rank 0's result, which must hold no tensor. Raises a worker's own exception, or WorkersLost.

    Each worker takes a GPU or a CPU, and by default an equal share of its node's cores as threads.
    """
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.5"
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # a process that waits for notices nobody sends
    no_retries: Any = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
    # Only Train's controller, which runs on this node, uses the folder. Checkpoints do not pass through it.
    with tempfile.TemporaryDirectory(dir=private_scratch(), ignore_cleanup_errors=True) as storage:
        trainer = _Trainer(
            partial(_work, function, threads, use_gpu),
            backend_config=_OwnRendezvous(),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=use_gpu),
            run_config=ray.train.RunConfig(
                name="pnpscale",
                storage_path=storage,
                failure_config=no_retries,
            ),
        )
        # In the main thread, Ray would take over Ctrl-C and exit with status 0.
        fitted: Future[Any] = in_background(trainer.fit)
        while not wait([fitted], POLL_SECONDS).done:
            while_waiting()
    try:
        return fitted.result().return_value
    except ray.train.WorkerGroupError as error:
        raise _cause(error) from None
    except ray.train.ControllerError as error:
        if isinstance(error.controller_failure, RayTrainError | ray.exceptions.RayActorError):
            raise WorkersLost(f"The workers did not start: {error.controller_failure}") from None
        raise
    except ray.exceptions.RayActorError:
        # Its workers' resources stay reserved until this process ends, so trying again here could not work.
        raise UserError("Ray Train's controller was killed. Run the same command to resume.") from None


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its peers' GPUs to copy between them directly


@dataclass
class _OwnRendezvous(BackendConfig):
    """Ray's torch backend always meets through a TCP store, which listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _NoCoordinator(FixedScalingPolicy):
    """Train's coordinator takes seconds to start, and its requests to the autoscaler outlive a killed job."""

    def after_controller_start(self, train_run_context: object) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        unused = {"DatasetsCallback"}  # starts a process for Ray Data
        if private_scratch() or not get_dashboard_url():
            unused.add("PlacementGroupCleanerCallback")  # would log a failure each second
        return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unused]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["scaling_policy"] = _NoCoordinator(arguments["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**arguments)


def _work(function: Callable[[], Value], threads: int | None, use_gpu: bool) -> Value:
    restore_home()
    from pnpscale.engine.process import joined

    context, gpu = ray.train.get_context(), None
    if use_gpu:
        from ray.train.torch import get_device

        gpu = get_device().index
    threads = threads or min(max(_cores() // context.get_local_world_size(), 1), MAX_THREADS)
    rank = context.get_world_rank()
    with joined(_rendezvous(rank), rank, context.get_world_size(), threads, gpu):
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


def in_background(action: Callable[[], Value]) -> Future[Value]:
    """Unlike an executor's, this thread does not hold up the exit after Ctrl-C."""
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _cause(error: "ray.train.WorkerGroupError") -> BaseException:
    """The failure that came first. The other workers stay blocked in a collective, or fail because of it."""
    failures = list(error.worker_failures.values())
    killed = any(isinstance(failure, RayTrainError) for failure in failures)
    for failure in failures:
        if isinstance(failure, UserError) and not (killed and isinstance(failure, NotConnected)):
            return failure
    if killed:
        return WorkersLost("A worker was killed or lost its node")
    if broken := [str(failure).strip() for failure in failures if _is_from_a_peer(failure)]:
        return WorkersLost(f"A worker was killed or lost its node, or the network failed ({broken[0]})")
    failures[0].add_note(f"\n{error}")  # has the worker's traceback
    return failures[0]


def _is_from_a_peer(failure: Exception) -> bool:
    """The survivors of a lost node notice before Ray does. gloo's errors have no class of their own."""
    from_gloo = isinstance(failure, RuntimeError) and "gloo/transport" in str(failure)
    return from_gloo or type(failure).__name__ in ("DistBackendError", "DistNetworkError", "DistStoreError")
