"""The batch script against stand-ins for Slurm and Ray. benchmarks/slurm.py runs it on the real ones."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "infra/slurm.sbatch"
STAND_INS = {
    "env": f'[[ $1 != --*-signal* ]] && exec {shutil.which("env")} "$@"',  # as in coreutils 8.30
    "scontrol": "echo NodeAddr=127.0.0.1",
    "scancel": "",
    # Slurm starts a task with no signal blocked.
    "srun": f"""while [[ $1 == --* ]]; do shift; done
        exec {sys.executable} -c 'import os, signal, sys
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.execvp(sys.argv[1], sys.argv[1:])' "$@" """,
    "ray": """if [[ $1 == start ]]; then grep SigBlk /proc/self/status >>"$RECORD"; sleep 2; fi""",
    "python": f"""[[ $2 == pnpscale.* ]] || exec {sys.executable} "$@"
        for _ in $(seq 200); do [[ $(wc -l <"$RECORD") == 2 ]] && exit 7; sleep 0.1; done""",
}


@pytest.mark.slow
def test_ray_starts_on_each_node_with_sigterm_blocked_and_the_job_ends_as_its_driver(tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!{shutil.which('bash')}\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (record := tmp_path / "record").touch()
    job = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "a", "SLURM_CPUS_ON_NODE": "1", "SLURM_JOB_NUM_NODES": "2"}
    environment = os.environ | job | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RECORD": str(record)}
    assert subprocess.run(["bash", SCRIPT, "train"], env=environment).returncode == 7
    masks = [int(line.split()[1], 16) for line in record.read_text().splitlines()]
    assert masks == [1 << signal.SIGTERM - 1] * 2
