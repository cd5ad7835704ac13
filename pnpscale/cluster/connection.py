"""Which Ray a command uses, and what its paths mean there."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pnpscale.cluster.local import private_ray
from pnpscale.config.cluster import ClusterConfig
from pnpscale.cores import usable_cores
from pnpscale.errors import UserError
from pnpscale.storage import is_local, locate


def in_job() -> bool:
    """Whether `ray job submit` started this. RAY_ADDRESS would not tell: users set it in order to submit."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def on_cluster(config: ClusterConfig) -> bool:
    return in_job() or config.address is not None


@contextlib.contextmanager
def connected(config: ClusterConfig, workers: int) -> Iterator[None]:
    """Join the cluster, or else start a private Ray with room for `workers`. Import Ray only inside this."""
    if not on_cluster(config):
        with private_ray(max(usable_cores(), workers)):
            yield
        return
    import ray

    try:
        ray.init(config.address or "auto")
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"cluster.address={config.address} cannot be joined: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def lasting(location: str) -> str:
    """Where a path lies for a Ray job, whose own directory is a temporary copy. Unchanged outside a job."""
    if not in_job() or "://" in location:
        return location
    base, path = locate(os.environ.get("PNPSCALE_STORAGE") or "~"), Path(location).expanduser()
    place = locate(path) if path.is_absolute() else base / location
    if is_local(place) and "runtime_resources" in Path(place.path).resolve().parts:
        raise UserError(f"{place} is in the job's temporary directory, which Ray deletes. Choose another.")
    return str(place)
