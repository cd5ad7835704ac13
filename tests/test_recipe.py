import pytest
import yaml

from tests.harness import job
from tests.rows import clinic, pack_table, write_table


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([], ("muon", 0.005)),
        (["task=segment"], ("muon", 0.015)),
        (["train.optimizer=adamw"], ("adamw", 0.003)),
        (["train.optimizer=adamw", "task=segment"], ("adamw", 0.001)),
        (["train.learning_rate=0.1"], ("muon", 0.1)),
        (["preset=gpu"], ("adamw", 0.0007)),
    ],
)
def test_the_rate_follows_the_optimizer_and_both_are_recorded(phantoms, tmp_path, keys, expected):
    job(phantoms, tmp_path, *keys)
    recorded = yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]
    assert (recorded["optimizer"], recorded["learning_rate"]) == expected


def test_rows_take_adamw(tmp_path):
    data = pack_table(write_table(tmp_path / "t.csv", clinic()), tmp_path / "data", "positive=ill").root
    run = job(data, tmp_path / "run")
    assert (run.optimizer, run.peak_rate) == ("adamw", 0.001)
