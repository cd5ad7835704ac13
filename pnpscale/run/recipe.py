"""The optimizer, learning rate, batch and length that a run gets by default.

The values for the default width were chosen on validation data. Wider models scale them by the usual rules.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, cast

from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.decode.labels import Label
from pnpscale.model.architecture import Architecture
from pnpscale.tasks.base import Task

WIDTH = 128  # of a token, for which the values below hold
LEAST_EPOCHS, LEAST_STEPS, LEAST_BATCHES = 10, 200, 16  # the last is per epoch, for an enlarged batch
WARMUP, LONGEST_WARMUP, LEAST_WARMUP_STEPS = 0.03, 0.1, 20
AFTER_TUNING = 1 / 3  # of the steps, since a fine-tuned encoder already knows the training cases
# The rate falls with this power of the width, so that a step changes a layer's output by as much.
RATE_POWER = {"muon": 0.5, "adamw": 1.0}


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
    given, wider, task = config.train, max(model.token_width / WIDTH, 1), cast(Task, model.task)
    tokenizers = list(model.tokenizers.values())
    # Muon was measured to help only where the model learns its own convolutions.
    learns = not model.frozen and all(each.learns_convolutions for each in tokenizers)
    optimizer = given.optimizer or ("muon" if learns else "adamw")
    rate, length = tokenizers[0].recipe(task.recipes[optimizer], bool(model.frozen))
    counts = dataset.splits["train"].labels
    labelled = sum(counts[: Label.IGNORE]) * config.data.label_fraction
    samples = (labelled if task.labelled else sum(counts)) * config.data.train_fraction
    usual = tokenizers[0].batch_size(task.batch_size)
    # It does not follow the workers, or their number could not change on a resume.
    doublings = int(math.log2(max(min(wider**1.5, samples / LEAST_BATCHES / usual), 1)))
    batch_size = given.batch_size or max(usual * 2**doublings, config.workers * given.accumulation)
    seen = max(length * math.sqrt(samples), LEAST_EPOCHS * samples)  # small sets need more passes
    share = AFTER_TUNING if config.model.tuning_epochs and not task.pixels else 1
    steps = given.steps or math.ceil(share * max(seen / batch_size, LEAST_STEPS * wider))
    warmup = min(max(WARMUP, LEAST_WARMUP_STEPS * wider / steps), LONGEST_WARMUP)
    return Recipe(
        optimizer,
        given.learning_rate or rate / wider ** RATE_POWER[optimizer],
        batch_size,
        steps,
        warmup if given.warmup is None else given.warmup,
    )
