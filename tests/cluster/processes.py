"""Real commands and Ray nodes, with a way to find every process that they start."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from pnpscale.cluster import reaper
from pnpscale.cluster.local import private_environment
from pnpscale.engine.checkpoints import complete
from pnpscale.system.journal import Follower

ROOT = Path(__file__).parents[2]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]


class Program:
    """Its processes are found by a mark in their environment, so that orphans count too."""

    def __init__(self, *command, environment=None):
        self._mark = uuid.uuid4().hex
        self._out, self._error = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        # Ray writes its process titles over the environment unless told not to.
        settings = os.environ | (environment or {}) | {"TEST_MARK": self._mark, "SPT_NOENV": "1"}
        self.process = subprocess.Popen(
            command,
            env={name: value for name, value in settings.items() if value is not None},
            stdout=self._out,
            stderr=self._error,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        reaper.reap("TEST_MARK", self._mark)
        self.process.wait()

    def processes(self):
        return reaper.marked("TEST_MARK", self._mark)

    def workers(self):
        return [process for process in self.processes() if "RayTrainWorker" in command_line(process)]

    @property
    def out(self):
        return _text(self._out)

    @property
    def error(self):
        return _text(self._error)

    def wait_until(self, condition, poll_seconds=0.2):
        while True:
            running = self.process.poll() is None
            if condition():
                return
            assert running, self.out + self.error
            time.sleep(poll_seconds)

    def wait_for_steps(self, folder, beyond=0):
        self.wait_until(lambda: last_step(folder) > beyond)

    def finish(self):
        status = self.process.wait(timeout=500)
        assert not self.processes()
        return status, self.out, self.error


def train(data, folder, *arguments):
    return Program(
        sys.executable, "-m", "pnpscale.train", f"data.path={data}", f"run.dir={folder}", *arguments
    )


class Cluster:
    """A head that takes jobs and has no CPUs for workers, as in infra/. It has a token and calls nobody."""

    def __init__(self, environment=None, address="127.0.0.2"):
        self.home, self.port = Path(tempfile.mkdtemp(prefix="pnp", dir="/tmp")), _free_port()
        dashboard = _free_port()
        self.environment = private_environment(self.home) | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # or no node may join
            # Ray takes a minute by default to give up on a node.
            "RAY_health_check_period_ms": "500",
        }
        del self.environment[reaper.MARK]
        self.environment |= environment or {}
        self.address, self.nodes = address, []
        self.head = self._start(
            "--head",
            "--num-cpus=0",
            f"--port={self.port}",
            f"--dashboard-port={dashboard}",
            f"--ray-client-server-port={_free_port()}",
            f"--temp-dir={self.home}",
            f"--node-ip-address={address}",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.home, ignore_errors=True)

    def add_node(self, address=None, **how):
        own = f"--node-ip-address={address or f'127.0.0.{2 + len(self.nodes)}'}"
        # In the head's folder, each new node would unpack the job's files again under the others' feet.
        folder = f"--temp-dir={self.home}/{len(self.nodes)}"
        return self._start(f"--address={self.address}:{self.port}", "--num-cpus=1", own, folder, **how)

    def run(self, *command, **environment):
        return Program(*command, environment=self.environment | environment)

    def submit(self, *arguments, **environment):
        script = sys.executable, ROOT / "launch/submit.py"
        address = self.environment["RAY_API_SERVER_ADDRESS"]
        return self.run(*script, *arguments, RAY_ADDRESS=address, **environment)

    def _start(self, *options, prefix=(), environment=None):
        ports = "--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={_free_port()}"
        command = *prefix, *RAY, "start", "--block", f"--object-store-memory={2**27}", *ports, *options
        self.nodes.append(node := self.run(*command, PYTHONUNBUFFERED="1", **environment or {}))
        node.wait_until(lambda: "Ray runtime started" in node.out)
        return node


def last_step(folder):
    try:
        return max((line["step"] for line in Follower(folder / "metrics.jsonl").new_records()), default=0)
    except FileNotFoundError:
        return 0


def last_checkpoint(folder):
    while True:
        with contextlib.suppress(FileNotFoundError):  # one was pruned during the listing
            found = complete(folder / "checkpoints")
            return int(found[-1].name.removeprefix("step-")) if found else 0


def command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def _text(file):
    file.seek(0)
    return file.read()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
