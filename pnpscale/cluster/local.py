"""A Ray for this run alone: it contacts nothing, listens on loopback, and leaves no process behind."""

import contextlib
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from pnpscale.cluster import reaper

REAL_HOME = "PNPSCALE_REAL_HOME"
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


TOKEN = secrets.token_hex(32)  # Ray keeps the first that it sees for the life of the process


def private_environment(home: Path) -> dict[str, str]:
    """Settings that must be in place before Ray is imported."""
    # Even with usage statistics off, Ray asks cloud metadata services where it is unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        REAL_HOME: str(Path.home()),
        reaper.MARK: str(home),
        "SPT_NOENV": "1",  # or Ray writes its process titles over the mark
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
        "RAY_AUTH_MODE": "token",  # keeps out other users of this machine
        "RAY_AUTH_TOKEN": TOKEN,
        "RAY_enable_worker_prestart": "0",  # Train's actors never take those processes
        "RAY_prestart_worker_first_driver": "0",
        # There is no dashboard. Train would look for one among the machine's other Rays.
        "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def private_scratch() -> str | None:
    """The private Ray's folder, in its driver and workers. None on a cluster."""
    return os.environ.get(reaper.MARK)


def restore_home() -> None:
    """Only Ray's own processes need the other home. Storage credentials are in the real one."""
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]


@contextlib.contextmanager
def private_ray(cpus: int, **options: Any) -> Iterator[None]:
    # Ray's socket paths must stay under 104 bytes, which rules out most values of TMPDIR.
    scratch = tempfile.mkdtemp(prefix="pnp", dir="/tmp")
    with contextlib.ExitStack() as stack:
        stack.callback(os.environ.update, dict(os.environ))
        stack.callback(os.environ.clear)
        os.environ.update(private_environment(Path(scratch)))
        with _signals_held():  # children inherit that, and so outlast a signal sent to the whole group
            command = [sys.executable, "-P", reaper.__file__]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
            import ray

            stack.callback(ray.shutdown)
            stack.callback(_end_helpers, scratch)
            ray.init(
                "local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=2**27,
                _temp_dir=scratch,
                **options,
            )
        restore_home()
        yield


def _end_helpers(scratch: str) -> None:
    """Ray would wait a second for each, since they do not hear its SIGTERM. It needs those that stay."""
    for process in set(reaper.marked(reaper.MARK, scratch)) & set(psutil.Process().children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() not in ("gcs_server", "raylet") and reaper.__file__ not in process.cmdline():
                process.kill()


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
