"""Which Ray a command uses."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pnpscale.cluster.local import private_ray
from pnpscale.config.cluster import ClusterConfig
from pnpscale.config.paths import in_job
from pnpscale.system.cores import usable_cores
from pnpscale.system.errors import UserError


def on_cluster(config: ClusterConfig) -> bool:
    return in_job() or config.address is not None


@contextlib.contextmanager
def connected(config: ClusterConfig, workers: int, quiet: bool = False) -> Iterator[None]:
    """Join the cluster, or else start a private Ray with room for `workers`. Import Ray only inside this."""
    options: dict[str, Any] = {"logging_level": "ERROR", "log_to_driver": False} if quiet else {}
    if not on_cluster(config):
        with private_ray(max(usable_cores(), workers), **options):
            yield
        return
    import ray

    try:
        ray.init(config.address or "auto", **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"cluster.address={config.address} cannot be joined: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()
