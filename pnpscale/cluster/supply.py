"""How many workers the cluster can supply, now and once it has grown."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import ray
import yaml
from ray.util.placement_group import placement_group, remove_placement_group

from pnpscale.cluster.local import private_scratch
from pnpscale.config.train import TrainConfig
from pnpscale.errors import UserError

WAIT_SECONDS = 900
SETTLE_SECONDS = 1.0  # for Ray to grant all the places that are free already


class Places:
    """Asks for a place per worker. An autoscaler sees that demand, and it lapses with this process."""

    def __init__(self, count: int, resource: str) -> None:
        self._groups = [placement_group([{resource: 1}]) for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for group in self._groups:
            remove_placement_group(group)

    def granted(self) -> int:
        table = ray.util.placement_group_table
        return sum(table(group)["state"] == "CREATED" for group in self._groups)


def worker_resource(device: str) -> str:
    return "GPU" if device == "cuda" or (device == "auto" and capacity("GPU")) else "CPU"


def capacity(resource: str) -> int:
    """The most that the cluster has, or that the autoscaler of `ray up` may start."""
    launched = _launcher_config()
    planned = sum(
        kind.get("resources", {}).get(resource, 0)
        * (kind.get("max_workers", 0) + (name == launched["head_node_type"]))
        for name, kind in launched.get("available_node_types", {}).items()
    )
    return int(max(ray.cluster_resources().get(resource, 0), planned))


def require_capacity(config: TrainConfig, resource: str) -> None:
    """Refuse at once what cannot come, unless the user has said that nodes are worth waiting for."""
    least, most = _least(config), capacity(resource)
    # KubeRay sets this in every pod, and keeps its autoscaler's limits where a job cannot read them.
    may_grow = "RAY_CLOUD_INSTANCE_ID" in os.environ and not (private_scratch() or _launcher_config())
    if most < least and config.cluster.wait_seconds is None and not may_grow:
        raise UserError(
            f"The run needs {least} {resource}s, one per worker, and there can be at most {most}. "
            f"{_advice(resource)} If more nodes will join, set cluster.wait_seconds."
        )


def wait_for_workers(
    config: TrainConfig, resource: str, say: Callable[[str], None], while_waiting: Callable[[], None]
) -> int:
    least, patience = _least(config), config.cluster.wait_seconds
    patience = WAIT_SECONDS if patience is None else patience
    began, told = time.monotonic(), False
    with Places(config.workers, resource) as places:
        while (granted := places.granted()) < config.workers:
            if (waited := time.monotonic() - began) > SETTLE_SECONDS:
                if granted >= least:
                    break
                shortage = f"{granted} of the {least} {resource}s that the run needs are free"
                if waited > patience:
                    raise UserError(
                        f"After {patience:g} s, {shortage}. {_advice(resource)} "
                        "To wait longer, raise cluster.wait_seconds."
                    )
                if not told:
                    say(f"Waiting up to {patience:g} s for workers: {shortage}.")
                    told = True
            while_waiting()
            time.sleep(0.1 if waited < SETTLE_SECONDS else 0.5)
    return granted


def _launcher_config() -> dict[str, Any]:
    """What `ray up` leaves on the head, where a job's driver runs."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    return yaml.safe_load(path.read_bytes()) if path.exists() and not private_scratch() else {}


def _least(config: TrainConfig) -> int:
    return config.cluster.min_workers or config.workers


def _advice(resource: str) -> str:
    return "Lower workers or cluster.min_workers" + (", or set device=cpu." if resource == "GPU" else ".")
