"""How the time of `pack` grows with the number of images, and how many planted duplicates it finds.

usage: python -m benchmarks.pack DATA_FOLDER [IMAGES ...]

The images are random crops of the chest X-rays, as 128 px JPEGs. One in a hundred is a darker, more
compressed copy of the one before it.
"""

import csv
import io
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from pnpscale.decode.files import list_images

EVERY = 100


def write_source(path: Path, originals: list[Image.Image], count: int) -> None:
    random = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(count):
            copy = number % EVERY == 1
            if not copy:
                original = originals[random.integers(len(originals))]
                left, top, right, bottom = random.uniform(0, 0.25, 4) * np.tile(original.size, 2)
                box = (left, top, original.width - right, original.height - bottom)
                image = original.resize((128, 128), Image.Resampling.BILINEAR, box)
            file = io.BytesIO()
            (image.point(lambda value: 0.8 * value) if copy else image).save(
                file, "JPEG", quality=60 if copy else 90
            )
            archive.writestr(f"{'ab'[number // 2 % 2]}/{number}.jpg", file.getvalue())


def measure(source: Path, out: Path, count: int) -> None:
    command = [
        sys.executable,
        "-m",
        "pnpscale.pack",
        f"source={source}",
        f"out={out}",
        "positive=a",
        "size=64",
    ]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit("pack failed")
    with (out / "samples.csv").open() as file:
        groups = {int(Path(row["source"]).stem): row["group"] for row in csv.DictReader(file)}
    found = [groups[number] == groups[number - 1] for number in range(1, count, EVERY)]
    busy = usage.ru_utime + usage.ru_stime
    print(
        f"| {count:,} | {seconds:.1f} | {1000 * busy / count:.2f} | "
        f"{busy / seconds:.2f} | {usage.ru_maxrss / 1024:.0f} | "
        f"{sum(found)} of {len(found)} |",
        flush=True,
    )


def main(folder: str, *counts: str) -> None:
    originals = [Image.open(io.BytesIO(file.read())) for file in list_images(f"{folder}/pneumonia.zip")]
    print(
        "| Images | Seconds | Core-ms per image | Cores busy | Peak MiB | Copies found |\n"
        + "| --- " * 6
        + "|"
    )
    for count in map(int, counts or (10_000, 30_000, 100_000)):
        with tempfile.TemporaryDirectory() as scratch:
            write_source(Path(scratch, "images.zip"), originals, count)
            measure(Path(scratch, "images.zip"), Path(scratch, "out"), count)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
