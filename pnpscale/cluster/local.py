"""A Ray for this run alone: it contacts nothing, listens on loopback, and leaves no process behind."""

import contextlib
import os
import secrets
import signal
import site
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def private_environment(home: Path) -> dict[str, str]:
    """Settings that must be in place before Ray is imported."""
    # Even with usage statistics off, Ray asks cloud metadata services where it is unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
        "RAY_AUTH_MODE": "token",  # keeps out other users of this machine
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


@contextlib.contextmanager
def private_ray(scratch: Path, cpus: int) -> Iterator[None]:
    environment, others = dict(os.environ), set(psutil.Process().children(recursive=True))
    os.environ.update(private_environment(scratch))
    import ray

    try:
        ray.init(
            "local", num_cpus=cpus, include_dashboard=False, object_store_memory=2**27, _temp_dir=str(scratch)
        )
        # Only Ray's own processes need the other home. Storage credentials are in the real one.
        os.environ["HOME"] = environment.get("HOME", str(scratch))
        yield
    finally:
        on_interrupt = signal.signal(
            signal.SIGINT, signal.SIG_IGN
        )  # a second Ctrl-C must not stop the clean-up
        started = set(psutil.Process().children(recursive=True)) - others
        ray.shutdown()
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=5)
        signal.signal(signal.SIGINT, on_interrupt)
        os.environ.clear()
        os.environ.update(environment)
