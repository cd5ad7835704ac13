"""A default segmentation run beside MONAI's UNet, on the same splits, size, augmentation and cores.

usage: python -m benchmarks.segmentation SOURCES OUT
"""

import math
import sys
import time
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from benchmarks.runs import SEEDS, packed, saved, whole_command
from pnpscale.config.train import AugmentConfig
from pnpscale.data.batches import training_batches
from pnpscale.data.dataset import Dataset, Label
from pnpscale.data.reader import SplitReader
from pnpscale.engine.process import reuse_freed_memory
from pnpscale.model.operator import model_inputs

EPOCHS, BATCH = 40, 16
# Normalisation and peak learning rate, chosen among by the first seed's validation Dice.
RECIPES = (("instance", 4e-3), ("batch", 4e-3), ("batch", 1.5e-2))


def unet(data: Path, seed: int, norm: str, rate: float) -> dict[str, float]:
    began, dataset = time.monotonic(), Dataset.open(data)
    pixels, device = dataset.preprocessing, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(seed)
    model = UNet(2, pixels.channels, 1, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm=norm).to(
        device
    )
    reader = SplitReader(dataset, "train", with_masks=True)
    steps = math.ceil(EPOCHS * len(reader) / BATCH)
    adam, criterion = torch.optim.AdamW(model.parameters(), rate, fused=True), DiceCELoss(sigmoid=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, rate, total_steps=steps, pct_start=0.05)

    def logits(images: torch.Tensor) -> torch.Tensor:
        return model(model_inputs({"images": images}, pixels)["images"].permute(0, 3, 1, 2))

    order = {"batch_size": BATCH, "seed": seed, "slots": slice(None)}
    for batch in training_batches(
        reader, range(steps), **order, augmentation=AugmentConfig(), size=pixels.size, device=device
    ):
        images, masks = batch["images"], batch["labels"]
        ignored = masks[:, None] == Label.IGNORE
        criterion(logits(images).masked_fill(ignored, -30), (masks[:, None] == Label.P).float()).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()

    model.eval()

    @torch.no_grad()
    def dice(split: str) -> float:
        cases = SplitReader(dataset, split, with_masks=True).read(np.arange(dataset.splits[split].samples))
        found = logits(torch.from_numpy(cases.inputs["images"]).to(device) / 255)[:, 0].cpu() >= 0
        truth = torch.from_numpy(cases.masks == Label.P)
        sizes = found.sum((1, 2)) + truth.sum((1, 2))
        return (2 * (found & truth).sum((1, 2)) / sizes).nan_to_num(1).mean().item()

    return {"val": dice("val"), "test": dice("test"), "seconds": time.monotonic() - began}


def compare(data: Path, out: Path) -> None:
    def peer(seed: int, norm: str, rate: float) -> dict[str, float]:
        return saved(
            out / f"unet/{data.name}-{seed}-{norm}-{rate}.json", partial(unet, data, seed, norm, rate)
        )

    recipe, cells = max(RECIPES, key=lambda recipe: peer(SEEDS[0], *recipe)["val"]), []
    for seed in SEEDS:
        ours, theirs = (
            whole_command(data, out / f"default/{data.name}-{seed}", f"seed={seed}"),
            peer(seed, *recipe),
        )
        cells.append((ours["test"]["dice"], ours["seconds"], theirs["test"], theirs["seconds"]))
    means = map(mean, zip(*cells, strict=True))
    print(
        "| {} | {:.3f} | {:.0f} | {:.3f} | {:.0f} | {}, {} |".format(data.name, *means, *recipe), flush=True
    )


def main(sources: Path, out: Path) -> None:
    reuse_freed_memory()  # as our workers do
    print("| Set | pnpscale Dice | seconds | UNet Dice | seconds | UNet's recipe |\n" + "| --- " * 6 + "|")
    for name in ("breast_ultrasound", "nuclei"):
        compare(packed(sources, out, name), out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
