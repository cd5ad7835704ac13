"""The `study` command on real Ray Tune, Ray Train and DeepSpeed."""

import json
import sys
from collections import Counter

import pandas as pd
import pytest

from pnpscale.config.cli import parse
from pnpscale.config.train import TrainConfig
from pnpscale.system.s3 import ATTEMPTS
from pnpscale.system.storage import locate
from tests.cluster.processes import Program
from tests.s3 import s3_server

pytestmark = pytest.mark.slow


def study(folder, *keys):
    command = sys.executable, "-m", "pnpscale.study", "study=planted-optimization", f"run.dir={folder}"
    return Program(*command, "device=cpu", "train.steps=20", "sen.validations=2", "sen.k_max=1", *keys)


def finished(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("trials/*/summary.json")}


def test_a_killed_study_resumes_without_repeating_a_trial(tmp_path):
    keys = "study.seeds=2", "study.ladder=[2]", "study.smallest_effect=0.9"  # so one round tunes
    with study(tmp_path, *keys) as first:
        first.wait_until(lambda: len(finished(tmp_path)) > 1)
    before = finished(tmp_path)
    (lost := min(before)).unlink()
    lost.with_name("ending.txt").write_text("failed: the store was away")
    del before[lost]
    with study(tmp_path, *keys) as second:
        status, out, error = second.finish()
    assert (status, error) == (0, "")
    assert before.items() < finished(tmp_path).items()
    result, trials = json.loads((tmp_path / "verdict.json").read_text()), pd.read_csv(tmp_path / "trials.csv")
    assert out.startswith("About ")
    assert f"The verdict is {result['verdict']}" in out
    assert (trials["status"] == "finished").sum() == len(finished(tmp_path)) == len(trials)
    assert [lever["effect"]["seeds"] for lever in result["levers"].values()] == [2, 2, 2]
    assert (tmp_path / "report.html").read_text().count("<svg") == 4


def test_a_search_ends_with_a_config_for_train(tmp_path):
    space = "study.space=[train.learning_rate=1e-3..1e-1, model.token_width=8|16]"
    with study(tmp_path, "study.kind=search", "study.trials=2", space) as command:
        assert command.finish()[::2] == (0, "")
    trials = pd.read_csv(tmp_path / "trials.csv")
    best = parse("train", TrainConfig, [f"config={tmp_path}/best.yaml"])
    assert len(trials) == 2
    assert trials["train.learning_rate"].sub(best.train.learning_rate).abs().min() < 1e-12


def test_a_trial_that_meets_an_outage_is_retried(phantoms, tmp_path):
    with s3_server() as s3:
        locate(s3.url).fs.put(f"{phantoms}/", f"{s3.url}/data/", recursive=True)
        s3.drops, s3.dropped_after = 10**9, 0
        keys = f"data.path={s3.url}/data", f"run.dir={tmp_path}", "study.kind=search", "study.trials=1"
        with Program(
            sys.executable,
            "-m",
            "pnpscale.study",
            *keys,
            "train.steps=4",
            "sen.k_max=1",
            "model.backbone=none",
        ) as command:
            command.wait_until(lambda: max(Counter(s3.ranges).values(), default=0) >= ATTEMPTS)
            s3.drops = 0
            assert command.finish()[0] == 0
    assert pd.read_csv(tmp_path / "trials.csv")["status"].tolist() == ["finished"]
    assert "Unreachable" in (tmp_path / "study.log").read_text()
