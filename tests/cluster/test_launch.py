"""The `train` command as a user runs it, on real Ray."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

import pnpscale
from pnpscale.cluster.local import private_environment
from pnpscale.storage import locate
from tests.harness import EAGER, SMALL, edits_made, lines, losses, summary
from tests.s3 import s3_server


class Command:
    """Finds the processes of one command by a mark in their environment, so that orphans count too."""

    def __init__(self, data, folder, *arguments):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "pnpscale.train",
                *SMALL,
                f"data.path={data}",
                f"run.dir={folder}",
                *arguments,
            ],
            # Ray writes its process titles over the environment unless told not to.
            env=os.environ | {"TEST_MARK": self.mark, "SPT_NOENV": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            process.kill()

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def wait_for_steps(self):
        metrics = self.folder / "metrics.jsonl"
        while not (metrics.exists() and metrics.stat().st_size):
            assert self.process.poll() is None, self.process.communicate()
            time.sleep(0.2)

    def finish(self):
        out, error = self.process.communicate(timeout=300)
        assert not self.processes()
        return self.process.returncode, out, error


def test_the_private_settings(tmp_path):
    settings = private_environment(tmp_path)
    assert (Path(settings["HOME"]) / "ray_bootstrap_config.yaml").read_text() == "{}\n"
    assert (settings["RAY_USAGE_STATS_ENABLED"], settings["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "disabled")
    assert settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert settings["RAY_AUTH_TOKEN"] != private_environment(tmp_path)["RAY_AUTH_TOKEN"]


@pytest.mark.slow
def test_two_ray_workers_match_one_plain_process_and_a_finished_run_is_left_alone(
    one_rank, phantoms, tmp_path
):
    run = "train.steps=20", "device=cpu", *EAGER
    reference = one_rank.train(phantoms, tmp_path / "plain", *run)
    with Command(phantoms, tmp_path / "ray", *run, "workers=2", "zero.stage=3") as command:
        status, out, error = command.finish()
    assert (status, error) == (0, "")
    assert losses(command.folder) == pytest.approx(losses(reference), abs=1e-4)
    assert edits_made(command.folder) == edits_made(reference)
    assert all(
        word in out
        for word in ("grow", "prune", "certified", f"AUC {summary(command.folder)['test']['auc']:.3f}")
    )
    assert "Ray" not in out
    assert "Ray" in (command.folder / "train.log").read_text()
    before = summary(command.folder)
    with Command(phantoms, tmp_path / "ray", *run) as again:
        assert "already finished" in again.finish()[1]
    assert summary(command.folder) == before


@pytest.mark.slow
def test_a_run_is_private_and_ctrl_c_leaves_nothing(phantoms, tmp_path):
    with Command(phantoms, tmp_path, "train.steps=1000000", "workers=2", "device=cpu") as command:
        command.wait_for_steps()
        started = [process for process in command.processes() if process.pid != command.process.pid]
        assert sum("RayTrainWorker" in " ".join(process.cmdline()) for process in started) == 2
        for process in started:
            environment = process.info["environ"]
            expected = private_environment(tmp_path) | {"HOME": environment["HOME"]}
            assert environment["HOME"] != os.environ["HOME"]
            assert (Path(environment["HOME"]) / "ray_bootstrap_config.yaml").exists()
            assert all(
                environment[key] == value for key, value in expected.items() if key != "RAY_AUTH_TOKEN"
            )
        sockets = [socket for process in command.processes() for socket in process.net_connections("inet")]
        assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
        for end in (end for socket in sockets for end in (socket.laddr, socket.raddr) if end):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, end
        os.killpg(command.process.pid, signal.SIGINT)  # as a terminal does
        assert command.finish()[::2] == (130, "interrupted\n")
    assert not Path(environment["HOME"]).exists()


@pytest.mark.slow
def test_a_damaged_shard_on_one_rank_stops_all_with_its_name(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    with (data / "val-000000.tar").open("r+b") as shard:  # the first image, which only rank 0 reads
        shard.seek(700)
        shard.write(b"damage")
    with Command(data, tmp_path / "run", "train.steps=20", "workers=3", "device=cpu") as command:
        status, _, error = command.finish()
    assert status == 1
    assert error.startswith("error: ")
    assert "val-000000.tar" in error
    assert "Traceback" not in error


@pytest.mark.slow
def test_a_killed_worker_is_reported_as_that(phantoms, tmp_path):
    with Command(phantoms, tmp_path, "train.steps=1000000", "workers=2", "device=cpu") as command:
        command.wait_for_steps()
        next(
            process for process in command.processes() if "RayTrainWorker" in " ".join(process.cmdline())
        ).kill()
        status, _, error = command.finish()
    assert status == 1
    assert error.startswith("error: A worker was killed")
    assert lines(tmp_path / "metrics.jsonl")


@pytest.mark.slow
def test_data_and_results_can_live_on_s3(one_rank, phantoms, tmp_path):
    run = "train.steps=20", "device=cpu", *EAGER
    reference = one_rank.train(phantoms, tmp_path, *run)
    with s3_server() as s3:
        for file in phantoms.iterdir():
            (locate(s3.url) / "data" / file.name).write_bytes(file.read_bytes())
        s3.refusals = s3.drops = 2
        with Command(f"{s3.url}/data", locate(s3.url) / "run", *run) as command:
            assert command.finish()[::2] == (0, "")
        assert s3.refusals == s3.drops == 0
        assert losses(command.folder) == pytest.approx(losses(reference), abs=1e-4)
        assert len(list(command.folder.glob("checkpoints/*/snapshot.json"))) == 2
        assert pnpscale.load(f"{s3.url}/run/model").band.certified
