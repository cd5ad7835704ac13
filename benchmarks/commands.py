"""Each command's seconds and peak memory, on a usual input and on ten times that. Linux only.

usage: python -m benchmarks.commands SOURCES OUT [images] [rows]

The images are crops of the chest X-rays, packed at 32 px. A row has 20 numbers, a category and a text.
"""

import contextlib
import csv
import io
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from benchmarks.runs import PLAIN, row, saved, table
from pnpscale.decode.files import list_images

USUAL = {"images": 3_000, "rows": 10_000}
SHORT = "train.steps=10", "sen.validations=2"
SEARCH = "study=search", "study.trials=2", "study.space=[sen.k_start=1|2]"


def write_source(path: Path, originals: list[Image.Image], count: int) -> None:
    random = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(count):
            original = originals[random.integers(len(originals))]
            left, top, right, bottom = random.uniform(0, 0.25, 4) * np.tile(original.size, 2)
            box = (left, top, original.width - right, original.height - bottom)
            original.resize((128, 128), Image.Resampling.BILINEAR, box).save(
                file := io.BytesIO(), "JPEG", quality=90
            )
            archive.writestr(f"{'ab'[number % 2]}/{number}.jpg", file.getvalue())


def source(sources: Path, folder: Path, kind: str, count: int) -> tuple[Path, list[str]]:
    """A file, and the keys that pack it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ("source.zip" if kind == "images" else "source.csv")
    if kind == "images" and not path.exists():
        write_source(
            path,
            [Image.open(io.BytesIO(file.read())) for file in list_images(f"{sources}/pneumonia.zip")],
            count,
        )
    elif not path.exists():
        random = np.random.default_rng(0)
        texts = pd.read_csv(sources / "sms_spam.tsv", sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)
        rows = pd.DataFrame(random.normal(size=(count, 20)).round(3)).add_prefix("x")
        rows["site"] = random.choice(list("cdefgh"), count)
        rows["message"] = (
            random.choice(texts["message"], count) + " " + random.choice(texts["message"], count)
        )
        rows.assign(label=np.where(rows["x0"] > 0, "a", "b")).to_csv(path, index=False)
    return path, ["positive=a", *(["size=32"] if kind == "images" else [])]


def measure(name: str, *arguments: str) -> dict[str, float]:
    """Memory is that of all the command's processes, with shared pages counted once."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", f"pnpscale.{name}", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            process.wait(0.25 * len(tree))
    if process.returncode:
        sys.exit(f"{name} failed")
    return {"seconds": time.monotonic() - began, "GiB": peak / 2**30}


def timed(sources: Path, folder: Path, kind: str, count: int) -> dict[str, dict[str, float]]:
    path, keys = source(sources, folder, kind, count)
    data, model = f"data.path={folder}/data", f"model={folder}/train"
    commands = {
        "pack": [f"source={path}", f"out={folder}/data", *keys],
        "train": [data, f"run.dir={folder}/train", *SHORT, *PLAIN],
        "pretrain": [data, f"run.dir={folder}/pretrain", *SHORT],
        "evaluate": [model, data, f"out={folder}/evaluation"],
        "calibrate": [model, data, f"out={folder}/calibrated"],
        "predict": [model, f"source={path}", f"out={folder}/predictions"],
        "export": [model, f"out={folder}/model.onnx"],
        "study": [data, f"run.dir={folder}/study", *SEARCH, *SHORT, *PLAIN],
    }
    cells = {name: saved(folder / f"{name}.json", measure, name, *keys) for name, keys in commands.items()}
    return cells | {"--help": saved(folder / "help.json", measure, "train", "--help")}


def main(sources: Path, out: Path, kinds: list[str]) -> None:
    for kind in kinds:
        counts = USUAL[kind], 10 * USUAL[kind]
        sizes = [timed(sources, out / f"commands/{kind}-{count}", kind, count) for count in counts]
        table("Command", *(f"{unit}, {count:,} {kind}" for count in counts for unit in ("Seconds", "GiB")))
        for name in sizes[0]:
            row(name, *(figure for cells in sizes for figure in cells[name].values()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:] or list(USUAL))
