"""Each command's seconds and peak memory, on a usual input and on ten times that. Linux only.

usage: python -m benchmarks.commands SOURCES OUT [images] [rows]

The images are chest X-rays. A row has 20 numbers, a category and a text. All settings are the defaults,
except that `pretrain` and the two trials of `study` take ten steps. `explain=true` gets a fiftieth of
the cases.
"""

import csv
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.runs import row, saved, table, watched
from pnpscale.decode.files import list_images

USUAL = {"images": 300, "rows": 1_000}
SHORT = "train.steps=10", "sen.validations=2"
SEARCH = "study=search", "study.trials=2", "study.space=[sen.k_start=1|2]", "folds=1"
FIT = "import sys, pnpscale; pnpscale.fit(*sys.argv[1:], positive='PNEUMONIA')"
PREDICT = "import sys, pnpscale; pnpscale.load(sys.argv[1]).predict(sys.argv[2]).to_frame()"


def write_source(sources: Path, folder: Path, kind: str, count: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    if kind == "images":
        files = list_images(f"{sources}/pneumonia.zip")
        with zipfile.ZipFile(path := folder / f"{count}.zip", "w") as archive:
            for file in (files[at] for at in random.choice(len(files), count, replace=False)):
                archive.writestr("/".join(Path(file.name).parts[-2:]), file.read())
        return path
    texts = pd.read_csv(sources / "sms_spam.tsv", sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)
    rows = pd.DataFrame(random.normal(size=(count, 20)).round(3)).add_prefix("x")
    rows["site"] = random.choice(list("cdefgh"), count)
    rows["message"] = random.choice(texts["message"], count)
    rows["label"] = np.where(rows["x0"] + rows["x1"] > random.normal(size=count), "PNEUMONIA", "NORMAL")
    rows.to_csv(path := folder / f"{count}.csv", index=False)
    return path


def timed(sources: Path, folder: Path, kind: str, count: int) -> dict[str, dict[str, float]]:
    path, few = (write_source(sources, folder, kind, own) for own in (count, count // 50))
    data, model = f"data.path={folder}/data", f"model={folder}/train"
    commands = {
        "pack": [f"source={path}", f"out={folder}/data", "positive=PNEUMONIA"],
        "train": [data, f"run.dir={folder}/train"],
        "evaluate": [model, data, f"out={folder}/evaluation"],
        "calibrate": [model, data, f"out={folder}/calibrated", "band.epsilon=0.2"],
        "predict": [model, f"source={path}", f"out={folder}/predictions"],
        "predict explain=true": [model, f"source={few}", f"out={folder}/maps"],
        "export": [model, f"out={folder}/model.onnx"],
        "pretrain": [data, f"run.dir={folder}/pretrain", *SHORT],
        "study": [data, f"run.dir={folder}/study", *SEARCH, *SHORT],
        "train --help": [],
    }
    programs = {name: ["-m", *f"pnpscale.{name}".split(), *keys] for name, keys in commands.items()} | {
        "load and predict, in Python": ["-c", PREDICT, f"{folder}/train", str(path)],
        "fit, in Python": ["-c", FIT, str(path), f"{folder}/fit"],
    }
    return {name: saved(folder / f"{name}.json", watched, *line) for name, line in programs.items()}


def main(sources: Path, out: Path, kinds: list[str]) -> None:
    for kind in kinds:
        counts = USUAL[kind], 10 * USUAL[kind]
        sizes = [timed(sources, out / f"commands/{kind}-{count}", kind, count) for count in counts]
        table("Command", *(f"{unit}, {count:,} {kind}" for count in counts for unit in ("Seconds", "GiB")))
        for name in sizes[0]:
            row(name, *(figure for cells in sizes for figure in cells[name].values()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:] or list(USUAL))
