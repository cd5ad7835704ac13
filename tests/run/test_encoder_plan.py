import dataclasses

import pytest

from pnpscale.data.dataset import Dataset, Split
from pnpscale.model.encoder import EncoderPlan
from pnpscale.run.encoder_plan import encoder_plan
from tests.harness import config


@pytest.mark.parametrize(
    ("task", "cases", "pixels", "side"),
    [
        ("classify", 500, 128, 13),
        ("classify", 3000, 128, 9),
        ("classify", 10**6, 128, 9),
        ("classify", 10**6, 32, 7),
        ("classify", 500, 1024, 16),
        ("segment", 500, 128, 16),
        ("segment", 3000, 128, 12),
    ],
)
def test_small_images_are_enlarged_only_in_small_sets(phantoms, task, cases, pixels, side):
    dataset = Dataset.open(phantoms)
    sized = dataclasses.replace(
        dataset,
        preprocessing=dataclasses.replace(dataset.preprocessing, shape=[pixels] * 2),
        splits={"train": Split([], [cases, 0, 0, 0])},
    )
    plan = encoder_plan(config("model.backbone=frozen:test_vit", f"task={task}"), sized, None)
    assert EncoderPlan(**plan).grid == [side, side]
