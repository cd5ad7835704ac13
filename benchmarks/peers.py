"""timm's ResNet-18 and MONAI's UNet, from scratch in a plain loop, on our splits and augmented batches."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional

from pnpscale.config.train import AugmentConfig
from pnpscale.data.batches import training_batches
from pnpscale.data.dataset import Dataset
from pnpscale.decode.labels import Label
from pnpscale.engine.hardware import choose_dtype
from pnpscale.engine.process import reuse_freed_memory
from pnpscale.inputs.combined import Inputs
from tests.harness import augmented, reader_of

EPOCHS, BATCH, LEAST_STEPS = {"classify": 8, "segment": 40}, {"classify": 64, "segment": 16}, 200
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def network(task: str, channels: int, norm: str) -> nn.Module:
    if task == "segment":
        return UNet(2, channels, 1, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm=norm)
    return timm.create_model("resnet18", in_chans=channels, num_classes=1)


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    truth = (labels[:, None] == Label.P).float()
    if labels.ndim == 1:
        return functional.binary_cross_entropy_with_logits(logits, truth)
    return DiceCELoss(sigmoid=True)(logits.masked_fill(labels[:, None] == Label.IGNORE, -30), truth)


def quality(logits: Tensor, truth: Tensor) -> dict[str, float]:
    found = logits >= 0
    if truth.ndim == 1:
        return {"auc": roc_auc_score(truth, logits), "accuracy": (found == truth).float().mean().item()}
    sizes = found.sum((1, 2)) + truth.sum((1, 2))
    return {"dice": (2 * (found & truth).sum((1, 2)) / sizes).nan_to_num(1).mean().item()}


def train(data: Path, seed: int, norm: str, rate: float) -> dict[str, Any]:
    """The time is that of the steps alone: no imports, validation or checkpoints."""
    reuse_freed_memory()  # as our workers do
    torch.manual_seed(seed)
    dataset = Dataset.open(data)
    task, pixels = dataset.task, dataset.preprocessing
    model = network(task, pixels.channels, norm).to(DEVICE, memory_format=torch.channels_last)
    readers = {split: reader_of(dataset, split, task == "segment") for split in ("train", "val", "test")}
    steps = max(math.ceil(EPOCHS[task] * len(readers["train"]) / BATCH[task]), LEAST_STEPS)
    adam = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, rate, total_steps=steps, pct_start=0.05)

    def logits(images: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, choose_dtype("auto", DEVICE) == torch.bfloat16):
            return model(
                Inputs(pixels).normalised({"images": images}, torch.float32)["images"].permute(0, 3, 1, 2)
            ).float()

    order, began = {"batch_size": BATCH[task], "seed": seed, "slots": slice(None)}, time.monotonic()
    for batch in training_batches(
        readers["train"], range(steps), augmented(readers["train"], AugmentConfig()), **order, device=DEVICE
    ):
        loss(logits(batch["images"]), batch["labels"]).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()
    results: dict[str, Any] = {"train_seconds": time.monotonic() - began}
    model.eval().requires_grad_(False)
    for split in ("val", "test"):
        cases = readers[split].read(np.arange(len(readers[split])))
        parts = torch.from_numpy(cases["images"]).to(DEVICE).split(BATCH[task])
        truth = torch.from_numpy(cases.get("masks", cases["labels"]) == Label.P)
        results[split] = quality(torch.cat([logits(part / 255)[:, 0].cpu() for part in parts]), truth)
    return results
