"""Which frozen encoder a run has, and at how many tokens."""

import dataclasses
import math
from typing import Any

import numpy as np

from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.deploy.description import Description
from pnpscale.model.encoder import plan_for
from pnpscale.run.defaults import FROZEN
from pnpscale.tasks import TASKS

PATCH = 14  # about that of any vision transformer, in pixels
LEAST_TOKENS, MOST_ENLARGED, MOST_TOKENS = 49, 160, 256
TOKENS_OF_A_SET = {False: 250_000, True: 400_000}  # by whether a task answers for pixels
REGIONS, CASES_FOR_REGIONS = 3, 1000  # a smaller set would learn them by heart


def encoder_plan(config: TrainConfig, dataset: Dataset, origin: Description | None) -> dict[str, Any] | None:
    """Small images are enlarged as far as the set's size makes that cheap."""
    name = config.model.backbone or ""
    own = dataset.preprocessing
    dense = TASKS[config.task or dataset.task].pixels
    if origin:
        return (
            origin.preprocessing.encoder and origin.preprocessing.encoder | {"dense": dense}
            if own.channels and not own.volume
            else None
        )
    if not (name.startswith(FROZEN) and own.channels) or own.volume:
        return None
    shape = [config.data.crop] * 2 if config.data.crop else own.shape
    affordable = TOKENS_OF_A_SET[dense] // sum(split.samples for split in dataset.splits.values())
    enlarged = np.clip(affordable, LEAST_TOKENS, MOST_TOKENS if dense else MOST_ENLARGED)
    tokens = config.model.tokens or max(min(math.prod(shape) // PATCH**2, MOST_TOKENS), int(enlarged))
    usual = REGIONS if dataset.splits["train"].samples >= CASES_FOR_REGIONS else 0
    regions = usual if config.model.regions is None else config.model.regions
    return dataclasses.asdict(plan_for(name.removeprefix(FROZEN), shape, tokens, dense, regions))
