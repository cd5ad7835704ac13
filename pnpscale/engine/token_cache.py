"""On a cluster of CPUs, the frozen encoder's work is shared out before training, and so done once."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np
import torch

from pnpscale.data.compression import npy_bytes
from pnpscale.data.folds import POOLED
from pnpscale.data.reader import SplitReader
from pnpscale.inputs.encoded import AT_ONCE, EncodedImages
from pnpscale.run.job import Job
from pnpscale.system.devices import CPU, choose_dtype, full_precision
from pnpscale.system.spool import Spool
from pnpscale.system.storage import write_whole
from pnpscale.system.workers import Workers

CASES = 128  # in a task


def encode_ahead(job: Job, workers: Workers) -> Iterator[None]:
    """Yields after each task. A run that would not show most of the views leaves them to its steps."""
    views, splits = job.config.augment.views, POOLED if job.folds else ("train",)
    counts = {split: job.dataset.splits[split].samples for split in splits}
    shown = job.steps * job.batch_size * max(len(job.folds), 1)
    used = job.config.data.label_fraction * job.config.data.train_fraction
    if not job.start.inputs.preprocessing.encoder or used < 1 or shown < views * sum(counts.values()):
        return
    done = {path.name for path in job.encoding.shared_tokens.glob("*.npy")}
    tasks = [
        (split, view, start)
        for split, count in counts.items()
        for view in range(views)
        for start in range(0, count, CASES)
        if _name(job, split, view, start) not in done
    ]
    with workers.started(job.encoding.shared_tokens, [str(job.dataset.root)]):
        yield from workers.map(partial(_encode, job), tasks, "Encoding images")


def _name(job: Job, split: str, view: int, start: int) -> str:
    return f"{view}-{job.dataset.numbers(split)[start]}.npy"


def _encode(job: Job, _: Spool, task: tuple[str, int, int]) -> None:
    (split, view, start), images = task, cast(EncodedImages, job.start.inputs[0])
    job.encoding.load(CPU, choose_dtype(job.config.precision, CPU))
    reader = SplitReader(job.dataset, split, [images])
    cases = reader.read(np.arange(start, min(start + CASES, len(reader))))
    parts = zip(*(torch.from_numpy(cases[name]).split(AT_ONCE) for name in ("images", "cases")), strict=True)
    tokenizer = job.architecture.tokenizers[images.kind]
    with full_precision():
        features = [
            images.of_views(stored, numbers, torch.full_like(numbers, view), job.config.augment, tokenizer)
            for stored, numbers in parts
        ]
    write_whole(
        job.encoding.shared_tokens / _name(job, split, view, start),
        npy_bytes(torch.cat(features).numpy()),
        shared=True,
    )
