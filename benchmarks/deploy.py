"""`predict` with the encoder cut to 40%, beside the probe as a script with a plain DataLoader.

usage: python -m benchmarks.deploy SOURCES OUT, after benchmarks.pruning
"""

import itertools
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.runs import command, row, table

COUNTS = (1, 200, 2000)
PROBE = """
import csv, sys, timm, torch
from torchvision import datasets, transforms
steps = [transforms.Resize((126, 126)), transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]
images = datasets.ImageFolder(sys.argv[1], transforms.Compose(steps))
model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=126).eval()
head, scores = torch.nn.Linear(768, 1), []
with torch.inference_mode():
    for batch, _ in torch.utils.data.DataLoader(images, 16):
        tokens = model.forward_features(batch)
        scores += head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)).sigmoid()[:, 0].tolist()
with open(sys.argv[2], "w") as file:
    csv.writer(file).writerows(zip((name for name, _ in images.samples), scores))
"""


def seconds(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def main(sources: Path, out: Path) -> None:
    table("Images", "Cut to 40%", "The default", "The probe")
    archive = zipfile.ZipFile(sources / "pneumonia.zip")
    models = ("cuts/pneumonia-1-0", "default/pneumonia-0")
    for count in COUNTS:
        names = (name for name in archive.namelist() if name.endswith(("jpg", "jpeg")))
        archive.extractall(folder := out / f"data/xrays-{count}", itertools.islice(names, count))
        keys = f"source={folder}", f"out={out / 'predictions'}"
        ours = [seconds(partial(command, "predict", f"model={out / model}", *keys)) for model in models]
        script = [sys.executable, "-c", PROBE, folder, out / "probe.csv"]
        row(count, *ours, seconds(partial(subprocess.run, script, check=True)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
