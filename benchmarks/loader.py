"""Augmented samples per core-second: pnpscale's loader beside the usual webdataset pipeline.

usage: python -m benchmarks.loader DATA_FOLDER

The peer decodes a JPEG with Pillow and applies torchvision's affine transform and colour jitter to each
sample, keeping gray images gray. It runs on the source files, and on files resized beforehand, which is its
best case. Our memory cache is off, so every sample is read and checked in every epoch.
The last line is for the reader alone, on a large set with a rare class.
"""

import contextlib
import io
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.runs import PLAIN, job_for
from benchmarks.usual_loader import endless_batches, write_shard
from pnpscale.config.pack import PackConfig
from pnpscale.config.train import AugmentConfig
from pnpscale.data import reader
from pnpscale.data.batches import training_batches
from pnpscale.data.dataset import Dataset
from pnpscale.data.order import training_samples
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.decode.files import list_images
from pnpscale.engine.process import reuse_freed_memory
from pnpscale.packing.pack import pack
from pnpscale.system.storage import locate
from tests.harness import augmented, reader_of

SETS = {"pneumonia.zip": ["PNEUMONIA"], "retinopathy_idrid.zip": ["2", "3", "4"]}
BATCH, ROUNDS = 32, 3
STEPS, SIZES = 32, (64, 224)  # a round is as long as a run, so it holds one read per lane
AUGMENT = AugmentConfig()


def ours(dataset: Dataset) -> Iterator[object]:
    return training_batches(
        split := reader_of(dataset, "train"),
        range(10**9),
        augmented(split, AUGMENT),
        batch_size=BATCH,
        seed=0,
        slots=slice(None),
        device=torch.device("cpu"),
    )


def ours_without_augmentation(dataset: Dataset) -> Iterator[object]:
    split = reader_of(dataset, "train", False)
    return split.stream(training_samples(len(split), BATCH, 0, step) for step in itertools.count())


def peer(source: str, shard: Path, size: int, mode: str, resized: bool) -> Iterator[object]:
    write_shard(shard, (file.read() for file in list_images(source)), size if resized else None, mode)
    return ((images / 255, labels) for images, labels in endless_batches(shard, size, mode, BATCH))


def rate(batches: Iterator[object]) -> float:
    start = time.process_time()  # of all threads
    for _ in range(STEPS):
        next(batches)
    return STEPS * BATCH / (time.process_time() - start)


def compare(source: str, positive: list[str], size: int, scratch: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = pack(PackConfig(source, str(scratch / "pack"), positive=positive, size=size))
    mode = "L" if dataset.preprocessing.channels == 1 else "RGB"
    loaders = [
        ours_without_augmentation(dataset),
        ours(dataset),
        peer(source, scratch / "source.tar", size, mode, resized=False),
        peer(source, scratch / "resized.tar", size, mode, resized=True),
    ]
    for loader in loaders:
        next(loader)
    rounds = [[rate(loader) for loader in loaders] for _ in range(ROUNDS)]
    plain, own, *peers = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    ratios = " | ".join(f"{other:,.0f} ({own / other:.1f}×)" for other in peers)
    print(f"| {Path(source).stem} | {size} | {plain:,.0f} | {own:,.0f} | {ratios} |", flush=True)


def rare_class(scratch: Path) -> None:
    """RGB at 224 px from the page cache, with 5% positives, in batches of 128."""
    noise = np.random.default_rng(0).integers(256, size=(64, 224, 224, 3), dtype=np.uint8)
    samples = [Sample(f"s{at}", noise[at % 64], int(at % 20 == 0), at) for at in range(12_000)]
    write_dataset(locate(scratch / "rare"), "classify", [], {"train": samples, "val": samples[:8]}).commit()
    job = job_for(*PLAIN, f"data.path={scratch}/rare", f"run.dir={scratch}/run")
    subset, rates = job.reader("train", job.task.repeats(job.config, job.counts)), {False: [], True: []}
    for seed, pinning in itertools.product(range(5), rates):
        steps = range(len(subset) // 128)
        read, start = psutil.Process().io_counters().read_chars, time.process_time()
        for arrays in subset.stream(training_samples(len(subset), 128, seed, step) for step in steps):
            if pinning:
                arrays["images"].copy()
        rates[pinning].append(128 * len(steps) / (time.process_time() - start))
        read = (psutil.Process().io_counters().read_chars - read) / subset.index["record"]["size"][0]
    alone, copied = map(statistics.median, rates.values())
    print(f"With 5% positives: {alone:,.0f}, and {copied:,.0f} with a copy such as pinning makes.")
    print(f"It reads {read / 128 / len(steps):.2f} samples for each one used.")


def main(folder: str) -> None:
    torch.set_num_threads(1)
    reuse_freed_memory()  # as in a training process; the peer gains from it too
    reader.CACHE_BYTES = 0
    print(
        "| Set | Size | Ours, reading only | Ours | Peer | Peer, resized beforehand |\n" + "| --- " * 6 + "|"
    )
    for (name, positive), size in itertools.product(SETS.items(), SIZES):
        with tempfile.TemporaryDirectory() as scratch:
            compare(f"{folder}/{name}", positive, size, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        rare_class(Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
