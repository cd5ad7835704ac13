"""Fine-tunes the encoder under a linear head, once, before it is frozen. Only training cases take part."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pnpscale.data.batches import Batch, Draws, training_batches
from pnpscale.data.subset import Subset
from pnpscale.inputs.images import Images
from pnpscale.model.encoder import Encoder, rounded
from pnpscale.model.units import GatedUnit
from pnpscale.run.defaults import TUNING_BATCH
from pnpscale.run.start import StartingModel
from pnpscale.system.devices import choose_dtype
from pnpscale.system.workers import tracked

WARMUP = 0.1
# A tensor's rate is a share of its own size, since norms and layer scales have been folded into it.
RATE, UNIT_DECAY = 2e-3, 0.95  # the second is from one unit to the one before
HEAD_RATE, BIAS_RATE, DROPOUT = 1.0, 0.02, 0.5  # the first is divided by the number of features


def tuned(encoder: Encoder, start: StartingModel, reader: Subset, device: torch.device) -> dict[str, Tensor]:
    """Its weights. The head is thrown away."""
    config, task = start.config, start.task
    steps = math.ceil((config.model.tuning_epochs or 0) * len(np.unique(reader.samples)) / TUNING_BATCH)
    print(f"Fine-tuning the encoder for {steps:,} steps, on {device}.", flush=True)
    head = nn.Linear(encoder.plan.outputs[1], task.questions, device=device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    adam = torch.optim.AdamW(_groups(encoder.to(device), head), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda step: min((step + 1) / (WARMUP * steps), (1 - step / steps) / (1 - WARMUP), 1)
    )
    in_bf16 = choose_dtype(config.precision, device) == torch.bfloat16
    for batch in tracked(_batches(start, reader, steps, head.in_features, device), "", steps):
        with torch.autocast(device.type, torch.bfloat16, in_bf16):
            features = encoder(batch["images"])
        logits = head(features * batch["shown"][:, None]).mT
        if task.pixels:
            logits = functional.interpolate(
                logits.unflatten(2, encoder.plan.grid), batch["labels"].shape[-2:], mode="bilinear"
            )
        logits = logits.flatten(0, 1)
        type(task).losses(logits, batch["labels"].reshape_as(logits)).mean().backward()
        nn.utils.clip_grad_norm_(encoder.parameters(), 1)
        adam.step()
        adam.zero_grad()
        schedule.step()
    return {name: rounded(tensor).cpu() for name, tensor in encoder.state_dict().items()}


def _groups(encoder: Encoder, head: nn.Linear) -> list[dict[str, Any]]:
    groups = [
        {"params": head.weight, "lr": HEAD_RATE / head.in_features},
        {"params": head.bias, "lr": BIAS_RATE},
    ]
    for depth, unit in enumerate(reversed(cast(list[GatedUnit], list(encoder.units)))):
        for tensor in (unit.weight, unit.output) if unit.groups else ():
            size = tensor.square().mean().sqrt().item()
            groups.append({"params": tensor.requires_grad_(), "lr": RATE * UNIT_DECAY**depth * size})
    return groups


def _batches(
    start: StartingModel, reader: Subset, steps: int, width: int, device: torch.device
) -> Iterator[Batch]:
    """Each with a new view of its images, and the features that are `shown` to the head."""
    images, config = Images(start.inputs.preprocessing), start.config

    def view(batch: Batch, draws: Draws, tokenizers: Mapping[str, Any]) -> Batch:
        own = images.augmented(batch, draws, config.augment, tokenizers[images.kind], len(reader))
        return own | {"shown": (draws(width).abs() >= DROPOUT) / (1 - DROPOUT)}

    augmented = partial(start.task.training_batch, view, start.architecture)
    return training_batches(
        reader,
        range(steps),
        augmented,
        batch_size=TUNING_BATCH,
        seed=config.seed,
        slots=slice(None),
        device=device,
    )
