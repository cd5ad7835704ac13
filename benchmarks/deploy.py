"""`predict` beside a ResNet-18 with a plain DataLoader.

usage: python -m benchmarks.deploy SOURCES OUT
"""

import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.runs import PLAIN, command, packed, whole_command
from pnpscale.decode.files import list_images

PEER = """
import csv, sys, timm, torch
from torchvision import datasets, transforms
steps = [transforms.Resize((64, 64)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
images = datasets.ImageFolder(sys.argv[1], transforms.Compose(steps))
model = timm.create_model("resnet18", num_classes=1).eval()
loader = torch.utils.data.DataLoader(images, 64, num_workers=int(sys.argv[3]))
with torch.inference_mode():
    scores = [score for batch, _ in loader for score in model(batch).sigmoid()[:, 0].tolist()]
with open(sys.argv[2], "w") as file:
    csv.writer(file).writerows(zip((name for name, _ in images.samples), scores))
"""


def seconds(action: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        began = time.monotonic()
        action()
        return time.monotonic() - began

    return median(once() for _ in range(repeats))


def speed(sources: Path, out: Path, run: Path) -> None:
    if not (folder := out / "data/xrays").exists():
        zipfile.ZipFile(sources / "pneumonia.zip").extractall(folder)
    keys = f"model={run}", f"out={out / 'predictions'}"
    one = f"source={next(folder.rglob('*.jp*g'))}"
    print(f"one image: {seconds(lambda: command('predict', *keys, one), 5):.1f} s")
    for split in ("test", "train"):
        part = next(folder.rglob(split))
        ours = seconds(lambda part=part: command("predict", *keys, f"source={part}"), 3)
        peers = ([sys.executable, "-c", PEER, part, out / "peer.csv", workers] for workers in "02")
        theirs = min(seconds(lambda peer=peer: subprocess.run(peer, check=True), 2) for peer in peers)
        print(f"{len(list_images(str(part)))} images: {ours:.1f} s, ResNet-18 {theirs:.1f} s")


def main(sources: Path, out: Path) -> None:
    data = packed(sources, out, "pneumonia", 64)
    whole_command(data, run := out / f"plain/{data.name}-0", "seed=0", *PLAIN)
    speed(sources, out, run)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
