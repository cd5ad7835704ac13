import dataclasses

import pytest
import yaml

from pnpscale.config.cli import CONFIGS, parse
from pnpscale.config.schema import flat
from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.run.recipe import recipe_for
from pnpscale.run.start import StartingModel
from pnpscale.system.errors import UserError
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
        (["model.token_width=512"], ("muon", 0.0025)),
        (["model.token_width=384", "train.optimizer=adamw"], ("adamw", 0.001)),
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


def recipe(phantoms, samples, *keys):
    config, dataset = parse("train", TrainConfig, keys), Dataset.open(phantoms)
    train = dataclasses.replace(dataset.splits["train"], labels=[samples // 2, samples // 2, 0, 0])
    dataset = dataclasses.replace(dataset, splits=dataset.splits | {"train": train})
    return recipe_for(config, dataset, StartingModel(config, dataset).architecture)


@pytest.mark.parametrize(
    ("preset", "batch", "steps", "warmup"),
    [("gpu", 256, 3907, 117), ("node", 1024, 1600, 160), ("cluster", 4096, 3200, 320)],
)
def test_presets_leave_the_training_to_the_recipe(phantoms, preset, batch, steps, warmup):
    keys = flat(yaml.safe_load((CONFIGS / "preset" / f"{preset}.yaml").read_text()))
    assert not [key for key in keys if key.startswith(("train.", "precision"))]
    large = recipe(phantoms, 100_000, f"preset={preset}")
    assert (large.optimizer, large.batch_size, large.steps) == ("muon", batch, steps)
    assert round(large.warmup * large.steps) == warmup
    assert large == recipe(phantoms, 100_000, f"preset={preset}", "workers=2")
    small = recipe(phantoms, 300, f"preset={preset}", "task=segment")
    assert small.batch_size == max(16, keys.get("workers", 1))
    assert small.warmup * small.steps >= 60


def test_a_run_keeps_the_defaults_that_it_began_with_but_not_keys_that_were_given(phantoms, tmp_path):
    job(phantoms, tmp_path, "train.steps=50")
    (tmp_path / "checkpoints").mkdir()
    record = yaml.safe_load((tmp_path / "config.yaml").read_text())
    record["train"] |= {"optimizer": "adamw", "warmup": 0.03}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(record))
    for _ in range(2):
        resumed = job(phantoms, tmp_path, "train.steps=50")
        assert (resumed.optimizer, resumed.warmup) == ("adamw", 0.03)
    with pytest.raises(UserError, match=r"train\.steps: 50 →"):
        job(phantoms, tmp_path)
