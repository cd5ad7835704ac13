"""The optimizer, learning rate, batch and length that a run gets by default.

The values for the default width were chosen on validation data. Wider models scale them by the usual rules.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset, Label
from pnpscale.model.architecture import Architecture

WIDTH = 128  # of a token, for which the values below hold
LEAST_EPOCHS, LEAST_STEPS, LEAST_BATCHES = 10, 200, 16  # the last is per epoch, for an enlarged batch
WARMUP, LONGEST_WARMUP, LEAST_WARMUP_STEPS = 0.03, 0.1, 20
# The rate falls with this power of the width, so that a step changes a layer's output by as much.
RATE_POWER = {"muon": 0.5, "adamw": 1.0}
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
    warmup: float

    def as_keys(self) -> dict[str, Any]:
        return {f"train.{key}": value for key, value in asdict(self).items()}


def recipe_for(config: TrainConfig, dataset: Dataset, model: Architecture) -> Recipe:
    """What the config gives, and the defaults for the rest."""
    given, wider = config.train, max(model.token_width / WIDTH, 1)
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
    usual = 16 if model.task == "segment" else 64
    # It does not follow the workers, or their number could not change on a resume.
    doublings = int(math.log2(max(min(wider**1.5, samples / LEAST_BATCHES / usual), 1)))
    batch_size = given.batch_size or max(usual * 2**doublings, config.workers * given.accumulation)
    seen = max(length * math.sqrt(samples), LEAST_EPOCHS * samples)  # small sets need more passes
    steps = given.steps or math.ceil(max(seen / batch_size, LEAST_STEPS * wider))
    warmup = min(max(WARMUP, LEAST_WARMUP_STEPS * wider / steps), LONGEST_WARMUP)
    return Recipe(
        optimizer,
        given.learning_rate or rate / wider ** RATE_POWER[optimizer],
        batch_size,
        steps,
        warmup if given.warmup is None else given.warmup,
    )
