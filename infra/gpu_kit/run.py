"""Runs the GPU tests, trains on X-rays, and benchmarks, in under ten minutes. Without a GPU it rehearses.

usage: python3 run.py [tests] [train] [benchmark]

All is unpacked into a temporary folder. The exit status is 1 if a stage failed or ran out of time.
"""

import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

SECONDS = 570
# By stage: Python's arguments, and the most seconds that it may take from the later stages.
STAGES = {
    "tests": ("-m pytest tests/engine/test_gpu.py -q --tb=short --show-capture=no", 240),
    "train": ("-m benchmarks.without_ray data.path=../xrays run.dir=../run model.backbone=none", 180),
    "benchmark": ("-m benchmarks.gpu ../xrays ../benchmark", SECONDS),
}


def run(arguments: str, seconds: float, folder: Path) -> str:
    # The machine's own torchvision, if it has one, was built for its torch.
    paths = ["code", "libraries", *([] if find_spec("torchvision") else ["vision"])]
    settings = {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in paths), "PYTHONUNBUFFERED": "1"}
    settings |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    settings |= {"PYTEST_PLUGINS": "pytest_timeout"}
    command = [sys.executable, *arguments.split()]
    process = subprocess.Popen(command, cwd=folder / "code", env=os.environ | settings, process_group=0)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main(stages: list[str]) -> None:
    deadline, results = time.monotonic() + SECONDS, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for path in Path(__file__).parent.glob("*.tar.xz"):
            with tarfile.open(path) as archive:
                archive.extractall(folder, filter="data")
        for stage in stages:
            (arguments, most), began = STAGES[stage], time.monotonic()
            print(f"\n== {stage}", flush=True)
            result = run(arguments, min(most, deadline - began), Path(folder))
            results.append(f"{stage}: {result} after {time.monotonic() - began:.0f} s")
    print("", *results, sep="\n")
    sys.exit(not all("passed" in result for result in results))


if __name__ == "__main__":
    main(sys.argv[1:] or list(STAGES)) if set(sys.argv[1:]) <= set(STAGES) else sys.exit(__doc__)
