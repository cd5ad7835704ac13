"""The `train` command as a user runs it, on a private Ray."""

import ipaddress
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from pnpscale.cluster.local import private_environment
from pnpscale.engine.checkpoints import complete
from pnpscale.system.storage import locate
from tests.cluster.processes import Program, last_checkpoint, last_step, train
from tests.harness import EAGER, SMALL, edits_made, job, lines, losses, summary


@pytest.fixture
def one_thread_each():
    """Two workers on two cores, as in the reference: the thread count changes the rounding."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


def test_the_private_settings(tmp_path):
    settings = private_environment(tmp_path)
    assert (Path(settings["HOME"]) / "ray_bootstrap_config.yaml").read_text() == "{}\n"
    assert (settings["RAY_USAGE_STATS_ENABLED"], settings["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "disabled")
    assert settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert (settings["RAY_AUTH_MODE"], len(settings["RAY_AUTH_TOKEN"])) == ("token", 64)


def blocked_checkpoint(folder, step):
    """A pipe in the place of one of its files. The run cannot get past it, however slow the test is."""
    path = Path(folder, f"checkpoints/step-{step:09d}/.part-0000-0000.safetensors.partial")
    path.parent.mkdir(parents=True)
    os.mkfifo(path)
    return path


def private_home(command, scratch):
    """Checks the settings and sockets of all that the command has started."""
    started = [process for process in command.processes() if process.pid != command.process.pid]
    assert len(command.workers()) == 2
    for process in started:
        environment = process.info["environ"]
        home = environment["HOME"]
        assert home != os.environ["HOME"]
        assert (Path(home) / "ray_bootstrap_config.yaml").exists()
        for key, value in private_environment(scratch).items():
            assert key == "RAY_AUTH_TOKEN" or environment[key] == value.replace(str(scratch), home)
    sockets = [socket for process in command.processes() for socket in process.net_connections("inet")]
    assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
    for end in (end for socket in sockets for end in (socket.laddr, socket.raddr) if end):
        assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, end
    return Path(home)


@pytest.mark.slow
def test_a_killed_worker_and_driver_and_a_damaged_checkpoint_change_no_bit(
    two_ranks, phantoms, tmp_path, one_thread_each
):
    run = *SMALL, *EAGER, "train.steps=40", "device=cpu", "workers=2", "run.checkpoint_seconds=0.1"
    reference, folder = two_ranks.train(phantoms, tmp_path / "plain", *run), locate(tmp_path / "ray")
    job(phantoms, folder, *run)
    edited_at = sorted({step for step, *_ in edits_made(reference)})
    early, late = (blocked_checkpoint(folder, step) for step in edited_at[1:3])
    with train(phantoms, folder, *run) as command:
        command.wait_until(lambda: last_checkpoint(folder))
        first = command.workers()
        first[0].kill()
        command.wait_until(lambda: "Resuming from the last checkpoint" in command.out)
        command.wait_until(lambda: not set(first) & set(command.workers()))
        early.unlink(missing_ok=True)
        command.wait_until(lambda: last_checkpoint(folder) >= edited_at[1])
        command.process.kill()
        while command.processes():  # or the test times out
            time.sleep(0.1)
    late.unlink(missing_ok=True)
    next(complete(folder / "checkpoints")[-1].glob("part-*")).write_bytes(b"damage")
    with train(phantoms, folder, *run) as command:
        status, out, error = command.finish()
    assert (status, error) == (0, "")
    assert losses(folder) == losses(reference)
    assert lines(folder / "edits.jsonl") == lines(reference / "edits.jsonl")
    assert edits_made(folder)
    shown = "grow", "prune", "is missing or damaged", f"AUC {summary(folder)['test']['auc']:.3f}"
    assert all(words in out for words in shown)
    assert "Ray" not in out
    assert "Waiting" not in out
    assert "Ray" in (folder / "train.log").read_text()
    before = summary(folder)
    with train(phantoms, folder, *run) as again:
        assert "already finished" in again.finish()[1]
    assert summary(folder) == before


@pytest.mark.slow
def test_a_run_is_private_keeps_others_out_and_saves_when_its_group_is_signalled(phantoms, tmp_path):
    run, folder = (
        (*SMALL, "train.steps=1000000", "workers=2", "device=cpu", "zero.stage=3"),
        locate(tmp_path / "run"),
    )
    with train(phantoms, folder, *run) as command:
        command.wait_for_steps(folder)
        home = private_home(command, tmp_path)
        with train(phantoms, folder, *run, "seed=1") as second:
            status, _, error = second.finish()
        assert status == 1
        assert f"is in use by process {command.process.pid}" in error
        os.killpg(command.process.pid, signal.SIGINT)  # as a terminal does
        status, out, error = command.finish()
    assert (status, error) == (128 + signal.SIGINT, "")
    assert f"Add run.dir={folder} to resume" in out
    assert last_checkpoint(folder) == last_step(folder)
    assert "seed: 0" in (folder / "config.yaml").read_text()
    assert not home.exists()
    assert not (folder / ".lease").exists()


@pytest.mark.slow
def test_a_damaged_shard_on_one_rank_stops_all_with_its_name_and_is_not_retried(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    with (data / "val-000000.tar").open("r+b") as shard:  # the first image, which only rank 0 reads
        shard.seek(700)
        shard.write(b"damage")
    with train(data, tmp_path / "run", *SMALL, "train.steps=20", "workers=2", "device=cpu") as command:
        status, out, error = command.finish()
    assert status == 1
    assert error.startswith("error: ")
    assert "val-000000.tar" in error
    assert "Traceback" not in error
    assert "Resuming" not in out


@pytest.mark.slow
def test_workers_that_cannot_connect_give_the_backends_own_error_and_are_not_retried(phantoms, tmp_path):
    run = f"data.path={phantoms}", f"run.dir={tmp_path}", *SMALL, "device=cpu"
    unknown_transport = {"GLOO_DEVICE_TRANSPORT": "pigeon"}
    with Program(sys.executable, "-m", "pnpscale.train", *run, environment=unknown_transport) as command:
        status, out, error = command.finish()
    assert status == 1
    assert error.startswith("error: The workers could not connect through gloo: makeDeviceFor")
    assert "Resuming" not in out


@pytest.mark.slow
def test_a_sweep_trains_folds_and_then_one_model_in_one_process_and_reports_to_ray(phantoms, tmp_path):
    with train(
        phantoms, tmp_path, *SMALL, "train.steps=4", "device=cpu", "folds=2,1", "--multirun"
    ) as command:
        assert command.finish()[::2] == (0, "")
    assert losses(tmp_path / "0") != losses(tmp_path / "1")
    assert [summary(tmp_path / job)["folds"] for job in "01"] == [2, 1]
    log = (tmp_path / "1/train.log").read_text()
    assert re.search(r"Reporting training result.*step-000000004.*val_auc", log)
