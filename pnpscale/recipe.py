"""The optimizer, learning rate and length that a run gets by default. All were chosen on validation data."""

import math
from dataclasses import dataclass

from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset, Label
from pnpscale.model.architecture import Architecture

LEAST_EPOCHS, LEAST_STEPS = 10, 200
# By task: the peak learning rate, and the samples seen for each unit of √N. A mask teaches more than a label.
ON_IMAGES = {
    "muon": {"classify": (5e-3, 700), "segment": (1.5e-2, 400), "pretrain": (5e-3, 1600)},
    "adamw": {"classify": (3e-3, 1600), "segment": (1e-3, 800), "pretrain": (1e-3, 1600)},
}
# Rows are soon learned by heart, and a pretrained backbone has little left to learn.
ROW_RATE, BACKBONE_RATE, SHORT = 1e-3, 5e-4, 500


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    learning_rate: float
    batch_size: int
    steps: int


def recipe_for(config: TrainConfig, dataset: Dataset, model: Architecture) -> Recipe:
    """What the config gives, and the defaults for the rest."""
    given = config.train
    # Muon was measured to help only where the model learns its own convolutions.
    optimizer = given.optimizer or ("adamw" if model.rows or model.backbone or model.frozen else "muon")
    rate, length = ON_IMAGES[optimizer][model.task]
    if not model.channels:
        rate, length = ROW_RATE, SHORT
    elif model.backbone:
        rate, length = rate if model.frozen else BACKBONE_RATE, SHORT
    counts = dataset.splits["train"].labels
    labelled = sum(counts[: Label.IGNORE]) * config.data.label_fraction
    samples = (sum(counts) if model.task == "pretrain" else labelled) * config.data.train_fraction
    batch_size = given.batch_size or (16 if model.task == "segment" else 64)
    seen = max(length * math.sqrt(samples), LEAST_EPOCHS * samples)  # small sets need more passes
    steps = given.steps or max(math.ceil(seen / batch_size), LEAST_STEPS)
    return Recipe(optimizer, given.learning_rate or rate, batch_size, steps)
