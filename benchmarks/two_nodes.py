"""Train on two nodes in separate network namespaces, and pull one's cable in mid-run. Needs iproute2.

usage: tests/isolated python -m benchmarks.two_nodes
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.faults import COMPARED, TOLERANCE, small_phantoms
from pnpscale.system.storage import locate
from tests.cluster.processes import RAY, Cluster, Program, last_checkpoint, last_step
from tests.harness import EAGER, SMALL, Ranks, edits_made, losses

NEAR, FAR, S3_PORT = "10.77.0.1", "10.77.0.2", 9000
RUN = [*SMALL, *EAGER, "train.steps=80", "device=cpu", "run.checkpoint_seconds=1"]


def far_machine(stack: contextlib.ExitStack, unshared: Path) -> list[str]:
    """A second network, joined by one cable, with its own `unshared`. Returns how to run commands there."""
    holder = stack.enter_context(
        Program("unshare", "--net", "--mount", "sh", "-c", "echo up; sleep infinity")
    )
    holder.wait_until(lambda: holder.out)
    there = ["nsenter", f"--target={holder.process.pid}", "--net", "--mount"]
    cable = f"ip link add near type veth peer name far netns {holder.process.pid}"
    subprocess.run(cable.split(), check=True)
    for prefix, end, address in (([], "near", NEAR), (there, "far", FAR)):
        for command in (f"address add {address}/24 dev {end}", f"link set {end} up", "link set lo up"):
            subprocess.run([*prefix, "ip", *command.split()], check=True)
    subprocess.run([*there, "mount", "-t", "tmpfs", "own", unshared], check=True)
    return there


def serve_s3(stack: contextlib.ExitStack) -> None:
    command = sys.executable, "-m", "moto.server", "--host", NEAR, "--port", str(S3_PORT)
    server = stack.enter_context(Program(*command))
    server.wait_until(lambda: "Running on" in server.error)
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{NEAR}:{S3_PORT}", AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test"
    )


def main(stack: contextlib.ExitStack) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This adds network interfaces. Run it under tests/isolated.")
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (unshared := scratch / "unshared").mkdir()
    there = far_machine(stack, unshared)
    serve_s3(stack)
    data, bucket = small_phantoms(scratch / "data"), locate("s3://scans")
    bucket.fs.mkdir("scans")
    bucket.fs.put(str(data), "scans/data", recursive=True)
    # Ray's own patience with a silent node, and no hint about which interface to use.
    as_shipped = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "RAY_health_check_period_ms"])
    cluster = stack.enter_context(Cluster(as_shipped, NEAR))
    cluster.add_node(NEAR)
    far = cluster.add_node(FAR, prefix=there)

    def submit(folder: object) -> Program:
        keys = "data.path=s3://scans/data", f"run.dir={folder}", "workers=2", "cluster.min_workers=1"
        command = "python", "-m", "pnpscale.train", *RUN, *keys
        return stack.enter_context(cluster.run(*RAY, "job", "submit", "--", *command))

    status, out, _ = submit(unshared / "run").finish()
    assert status == 1, out
    assert f"({FAR}) does not see the driver's files" in out, out
    print("A run.dir that each node has for itself was refused.")

    job = submit(folder := bucket / "run")
    job.wait_until(lambda: last_checkpoint(folder) >= 16)
    assert len(far.workers()) == 1
    subprocess.run([*there, "ip", "link", "set", "far", "down"], check=True)
    pulled = time.monotonic()
    job.wait_until(lambda: not far.workers())
    print(f"The cut-off worker had gone after {time.monotonic() - pulled:.0f} s.")
    job.wait_until(lambda: "Starting 1 of 2" in job.out)
    resumed = last_checkpoint(folder)
    job.wait_for_steps(folder, beyond=last_step(folder))
    print(f"One worker had resumed from step {resumed} after {time.monotonic() - pulled:.0f} s.")
    status, out, _ = job.finish()
    assert status == 0, out

    with Ranks(2, scratch) as ranks:
        reference = ranks.train(data, scratch / "undisturbed", *RUN)
    gaps = [abs(ours - theirs) for ours, theirs in zip(losses(folder), losses(reference), strict=True)]
    before, after = max(gaps[:resumed]), max(gaps[resumed:][:COMPARED])
    same_edits = edits_made(folder) == edits_made(reference)
    print(f"Largest difference in loss: {before:.1e} before, {after:.1e} after. Same edits: {same_edits}.")
    assert max(before, after) <= TOLERANCE


if __name__ == "__main__":
    with contextlib.ExitStack() as lifetime:
        main(lifetime)
