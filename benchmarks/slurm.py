"""Run infra/slurm.sbatch on a Slurm of two nodes on this host: it is requeued, resumes, and saves on scancel.

usage: tests/isolated python -m benchmarks.slurm
Needs root and Debian's slurm-wlm.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.faults import small_phantoms
from pnpscale.system.storage import locate
from tests.cluster.processes import ROOT, Program, last_checkpoint, last_step
from tests.harness import SMALL, lines

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
MpiDefault=none
KillWait=30
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=1
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def start_slurm(stack: contextlib.ExitStack, home: Path) -> None:
    run("ip", "address", "add", "10.77.0.1", "dev", "lo")  # Slurm resolves nothing on a host with no address
    (home / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname(), home=home))
    os.environ["SLURM_CONF"] = str(home / "slurm.conf")
    run("mungekey", "--keyfile", home / "munge.key")
    files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
    munge = stack.enter_context(Program("munged", "-F", "--force", f"--socket={home}/munge.socket", *files))
    munge.wait_until((home / "munge.socket").exists)
    for daemon in (["slurmctld"], ["slurmd", "-N", "a"], ["slurmd", "-N", "b"]):
        stack.enter_context(Program(*daemon, "-D"))


def main(stack: contextlib.ExitStack) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This starts daemons. Run it under tests/isolated.")
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    start_slurm(stack, home)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # as it is by default on Linux
    keys = *SMALL, f"data.path={small_phantoms(home / 'data')}", "workers=2", "train.steps=1000000"
    options = "--parsable", "--nodes=2", f"--chdir={home}", f"--output={home}/out"
    job = run("sbatch", *options, ROOT / "infra/slurm.sbatch", "train", *keys).strip()
    folder = locate(home / f"runs/slurm-{job}")

    def state() -> str:
        return run("squeue", "--noheader", "--states=all", f"--job={job}", "--format=%T").strip()

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            assert state() not in ("FAILED", "COMPLETED"), (home / "out").read_text()
            time.sleep(1)

    wait_until(lambda: last_step(folder) > 0)
    run("scontrol", "update", f"job={job}", "TimeLimit=3")  # brings the warning forward to now
    wait_until(lambda: state() == "PENDING")
    saved = last_checkpoint(folder)
    assert saved == last_step(folder)
    print(f"Near its time limit the job saved step {saved}, and was requeued.")
    run("scontrol", "update", f"job={job}", "TimeLimit=60", "StartTime=now")
    wait_until(lambda: last_step(folder) > saved)
    run("scancel", job)
    wait_until(lambda: state() == "CANCELLED")
    steps = [line["step"] for line in lines(folder / "metrics.jsonl")]
    assert steps == list(range(1, last_checkpoint(folder) + 1))
    assert (home / "out").read_text().count("Stopped by SIGTERM") == 2, (home / "out").read_text()
    print(f"It resumed, and scancel saved step {steps[-1]}.", (home / "out").read_text(), sep="\n")


if __name__ == "__main__":
    with contextlib.ExitStack() as lifetime:
        main(lifetime)
