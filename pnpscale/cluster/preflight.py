"""Before work on a cluster: each node has the same code, reads the input, and writes the same folder."""

import uuid
from collections.abc import Callable, Collection
from typing import Any

import ray
from upath import UPath

from pnpscale.system.errors import UserError
from pnpscale.system.storage import reporting_outages, write_whole

# Ray itself turns away a node with another version of Ray or Python.
PACKAGES = ("torch", "deepspeed", "numpy", "safetensors")
INSTALL = "Install the same on every node. `--working-dir .` sends pnpscale itself along."


def check_nodes(
    folder: UPath,
    source: object,
    read: Callable[[], None],
    resource: str,
    while_waiting: Callable[[], None],
    checked: Collection[str] = (),
) -> set[str]:
    """Check and return the nodes that could host a worker. One that gets lost is passed over."""
    nodes = {
        node["NodeID"]: f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get(resource) and node["NodeID"] not in checked
    }
    if not nodes:
        return set()

    def on_each(function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
        task = ray.remote(num_cpus=0, max_retries=0)(function)
        pending = {
            task.options(label_selector={"ray.io/node-id": node}).remote(*arguments): node for node in nodes
        }
        answers = {}
        while _living().intersection(pending.values()):
            for done in ray.wait(list(pending), num_returns=len(pending), timeout=0.5)[0]:
                node = pending.pop(done)
                try:
                    answers[node] = ray.get(done)
                except ray.exceptions.RayTaskError as error:
                    _refuse([f"{nodes[node]} cannot run pnpscale: {error.cause}"], INSTALL)
                except ray.exceptions.RayError:
                    del nodes[node]
            while_waiting()
        return answers

    def versions(packages: tuple[str, ...]) -> dict[str, str]:
        """Nested, so that it travels by value and runs where pnpscale is missing."""
        import hashlib
        from importlib import metadata, util
        from pathlib import Path

        found = {
            name: next((d.version for d in metadata.distributions(name=name)), "none") for name in packages
        }
        if not ((spec := util.find_spec("pnpscale")) and spec.origin):
            return found | {"pnpscale": "none"}
        code = b"".join(file.read_bytes() for file in sorted(Path(spec.origin).parent.rglob("*.py")))
        return found | {"pnpscale": f"code {hashlib.sha256(code).hexdigest()[:8]}"}

    ours = versions(PACKAGES)
    _refuse(
        [
            f"{nodes[node]} has {name} {theirs[name]}, and the driver has {ours[name]}"
            for node, theirs in on_each(versions, PACKAGES).items()
            for name in ours
            if theirs[name].partition("+")[0] != ours[name].partition("+")[0]  # a head may have a CPU build
        ],
        INSTALL,
    )
    token = f".preflight-{uuid.uuid4().hex}"
    write_whole(folder / token, b"")
    try:
        faults = on_each(_storage_fault, folder, token, source, read)
    finally:
        (folder / token).unlink()
    _refuse(
        [f"{nodes[node]} {fault}" for node, fault in faults.items() if fault],
        "Put the input and the output where every node has access: a bucket, or a shared file system.",
    )
    return set(nodes)


def _living() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _storage_fault(folder: UPath, token: str, source: object, read: Callable[[], None]) -> str:
    attempt = f"write {folder}"
    try:
        with reporting_outages(folder):
            if not (folder / token).exists():
                return f"does not see the driver's files in {folder}"
            reply = folder / f"{token}-{uuid.uuid4().hex}"
            write_whole(reply, b"")
            reply.unlink()
        attempt = f"read {source}"
        read()
    except (OSError, UserError) as error:
        return f"cannot {attempt}: {str(error).splitlines()[0]}"
    return ""


def _refuse(faults: list[str], advice: str) -> None:
    if faults:
        raise UserError("\n  ".join(["Not every node is ready:", *faults]) + f"\n{advice}")
