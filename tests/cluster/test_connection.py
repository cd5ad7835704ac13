import pytest

from pnpscale.cluster.connection import on_cluster
from pnpscale.config.cluster import ClusterConfig
from pnpscale.config.deploy import PredictConfig
from pnpscale.config.paths import job_location, leave_job_directory
from pnpscale.config.train import RunConfig, TrainConfig
from pnpscale.system.errors import UserError


def test_an_address_for_submitting_does_not_move_a_local_run(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    monkeypatch.setenv("PNPSCALE_STORAGE", "/elsewhere")
    assert not on_cluster(ClusterConfig())
    assert job_location("runs/a") == "runs/a"


def test_a_jobs_outputs_stay_out_of_its_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PNPSCALE_STORAGE", raising=False)
    assert job_location("runs/a") == str(tmp_path / "runs/a")
    monkeypatch.setenv("PNPSCALE_STORAGE", "memory://bucket")
    assert job_location("runs/a") == "memory://bucket/runs/a"
    assert job_location("/shared/a") == "/shared/a"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sent").mkdir()
    leave_job_directory(config := PredictConfig("runs/a", "sent"))
    assert (config.model, config.source, config.out) == (
        "memory://bucket/runs/a",
        "sent",
        "memory://bucket/predictions",
    )
    leave_job_directory(training := TrainConfig(run=RunConfig(cache="tokens")))
    assert training.run.cache == "memory://bucket/tokens"
    with pytest.raises(UserError, match="temporary directory"):
        job_location("/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/runs")
