"""The backbone, its fine-tuning, the crops and the folds that a run gets by default. A resume keeps them."""

import math
from typing import Any

import numpy as np
import torch

from pnpscale.band import cases_needed
from pnpscale.config.band import LIMITS
from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset, labels_of
from pnpscale.data.folds import POOLED
from pnpscale.decode.labels import Label
from pnpscale.system.devices import CPU, choose_device
from pnpscale.tasks import TASKS
from pnpscale.tasks.base import Task

FROZEN, BACKBONE = "frozen:", "vit_small_patch14_dinov2.lvd142m"  # Oquab et al., 2023; Apache-2.0
FOLDS = 5
CROP, LARGEST_WHOLE = 256, 384  # sides
TUNING_BATCH, TUNING_EPOCHS, CASES_FOR_TUNING = 16, 6, 400
TUNING_LENGTH = 500  # the most samples for each unit of √N


def fill_defaults(config: TrainConfig, dataset: Dataset, earlier: dict[str, Any]) -> None:
    task, shape = TASKS[config.task or dataset.task], dataset.preprocessing.shape
    if earlier:
        config.band.epsilon = config.band.epsilon or earlier.get("band.epsilon")
        config.model.backbone = config.model.backbone or earlier["model.backbone"]
        config.data.crop = config.data.crop or earlier.get("data.crop")
        config.folds = config.folds or earlier["folds"]
        if config.model.tuning_epochs is None:
            config.model.tuning_epochs = earlier.get("model.tuning_epochs", 0.0)
        return
    own_data = bool(config.data.path) and task.labelled and not config.init
    if is_default := not config.model.backbone:
        at_hand = config.model.backbone_file or config.run.dry  # a dry run needs no weights
        wanted = (
            own_data and dataset.preprocessing.channels and len(shape) == 2 and (at_hand or _downloaded())
        )
        config.model.backbone = FROZEN + BACKBONE if wanted else "none"
    if not config.data.crop and task.pixels and len(shape) == 2 and math.prod(shape) > LARGEST_WHOLE**2:
        config.data.crop = min(CROP, *shape)
    config.folds = config.folds or (FOLDS if own_data and _lacks_cases(config, dataset, task) else 1)
    if config.model.tuning_epochs is None:
        frozen = is_default and config.model.backbone != "none" and not config.freeze
        suits = frozen and config.folds == 1 and not dataset.preprocessing.rows
        config.model.tuning_epochs = _tuning_epochs(config, dataset) if suits else 0.0


def tuning_device(config: TrainConfig) -> torch.device:
    """That of the command itself, which on a cluster may lack the workers' GPUs."""
    return choose_device("cpu" if config.device == "cpu" else "auto")


def _tuning_epochs(config: TrainConfig, dataset: Dataset) -> float:
    """None on a CPU, where it would make a run up to five times as long."""
    share = config.data.label_fraction * config.data.train_fraction
    cases = share * sum(dataset.splits["train"].labels[: Label.IGNORE])
    if cases < CASES_FOR_TUNING or tuning_device(config) == CPU:
        return 0.0
    samples = min(TUNING_LENGTH * math.sqrt(cases), TUNING_BATCH * (config.train.steps or math.inf))
    return float(f"{min(TUNING_EPOCHS, samples / cases):.2g}")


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
