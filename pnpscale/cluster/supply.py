"""How many workers the cluster can supply, now and once it has grown."""

import os
from pathlib import Path
from typing import Any

import ray
import yaml

from pnpscale.cluster.local import private_scratch
from pnpscale.config.train import TrainConfig
from pnpscale.system.errors import UserError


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


def usable(resource: str) -> int:
    """What is free, or is held for workers that this job is starting."""
    job = ray.get_runtime_context().get_job_id()
    groups = (
        group
        for key, group in ray.util.placement_group_table().items()
        if key.endswith(job) and group["state"] == "CREATED"
    )
    held = sum(bundle.get(resource, 0) for group in groups for bundle in group["bundles"].values())
    return int(ray.available_resources().get(resource, 0) + held)


def require_capacity(config: TrainConfig, resource: str) -> None:
    """Refuse at once what cannot come, unless the user has said that nodes are worth waiting for."""
    least, most = config.cluster.min_workers or config.workers, capacity(resource)
    # KubeRay keeps its autoscaler's limits where a job cannot read them.
    if most < least and config.cluster.wait_seconds is None and not _on_kubernetes():
        raise UserError(
            f"The run needs {least} {resource}s, one per worker, and there can be at most {most}. "
            f"{_ask_for_less(resource)} If more nodes will join, set cluster.wait_seconds."
        )


def _on_kubernetes() -> bool:
    """KubeRay sets this variable in every pod, and `ray up` on its nodes."""
    return "RAY_CLOUD_INSTANCE_ID" in os.environ and not (private_scratch() or _launcher_config())


def _launcher_config() -> dict[str, Any]:
    """What `ray up` leaves on the head, where a job's driver runs."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    return yaml.safe_load(path.read_bytes()) if path.exists() and not private_scratch() else {}


def advice(resource: str) -> str:
    """For a run whose workers did not come in time."""
    if "provider" in _launcher_config():
        return (
            "A new account's spot GPU quota is 0, and a zone can run out of spot nodes. "
            "`infra/cluster.py check` shows the quota, and /tmp/ray/session_latest/logs/monitor.log on the "
            f"head the cloud's answer. {_ask_for_less(resource)}"
        )
    if _on_kubernetes():
        return (
            "`kubectl describe pods` tells why a pod is pending, such as a lack of spot GPU quota. "
            f"{_ask_for_less(resource)}"
        )
    return _ask_for_less(resource)


def _ask_for_less(resource: str) -> str:
    return "Lower workers or cluster.min_workers" + (", or set device=cpu." if resource == "GPU" else ".")
