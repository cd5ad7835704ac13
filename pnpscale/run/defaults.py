"""The backbone, the crops and the folds that a run gets by default. A resume keeps them."""

import math
from typing import Any

import numpy as np

from pnpscale.band import cases_needed
from pnpscale.config.band import LIMITS
from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset, labels_of
from pnpscale.data.folds import POOLED
from pnpscale.decode.labels import Label
from pnpscale.tasks import TASKS
from pnpscale.tasks.base import Task

FROZEN, BACKBONE = "frozen:", "vit_small_patch14_dinov2.lvd142m"  # Oquab et al., 2023; Apache-2.0
FOLDS = 5
CROP, LARGEST_WHOLE = 256, 384  # sides


def fill_defaults(config: TrainConfig, dataset: Dataset, earlier: dict[str, Any]) -> None:
    task, shape = TASKS[config.task or dataset.task], dataset.preprocessing.shape
    if earlier:
        config.band.epsilon = config.band.epsilon or earlier.get("band.epsilon")
        config.model.backbone = config.model.backbone or earlier["model.backbone"]
        config.data.crop = config.data.crop or earlier.get("data.crop")
        config.folds = config.folds or earlier["folds"]
        return
    own_data = bool(config.data.path) and task.labelled and not config.init
    if not config.model.backbone:
        at_hand = config.model.backbone_file or config.run.dry  # a dry run needs no weights
        wanted = (
            own_data and dataset.preprocessing.channels and len(shape) == 2 and (at_hand or _downloaded())
        )
        config.model.backbone = FROZEN + BACKBONE if wanted else "none"
    if not config.data.crop and task.pixels and len(shape) == 2 and math.prod(shape) > LARGEST_WHOLE**2:
        config.data.crop = min(CROP, *shape)
    config.folds = config.folds or (FOLDS if own_data and _lacks_cases(config, dataset, task) else 1)


def _lacks_cases(config: TrainConfig, dataset: Dataset, task: type[Task]) -> bool:
    """Whether calibration has too few to allow even one error. The default ε for masks adapts to them."""

    def units(*splits: str) -> np.ndarray:
        index = np.concatenate(list(map(dataset.index, splits)))
        wanted = [Label.NOT_P, Label.P][task.pixels :]
        counts = [
            [len(np.unique(index["group"][own == label])) for label in wanted] for own in labels_of(index).T
        ]
        return np.min(counts, 1)

    epsilon = LIMITS[-2] if task.pixels and not config.band.epsilon else min(config.band.limits)
    needed = cases_needed(epsilon, config.band.delta) * (1 if task.pixels else 1.6)
    return config.workers <= FOLDS and any((units("calibration") < needed) & (units(*POOLED) >= 2 * FOLDS))


def _downloaded() -> bool:
    import huggingface_hub

    file = f"timm/{BACKBONE}", "model.safetensors"
    if isinstance(huggingface_hub.try_to_load_from_cache(*file), str):
        return True
    print(f"Downloading {BACKBONE} (88 MB) from huggingface.co, once. Nothing of yours is sent.", flush=True)
    try:
        huggingface_hub.hf_hub_download(*file)
    except Exception as error:  # those of the hub and of the network share no class
        print(f"It cannot be had ({type(error).__name__}), so this run learns its own tokenizer.", flush=True)
        return False
    return True
