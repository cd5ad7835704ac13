"""Real ranks without Ray, and small models and jobs to give them."""

import contextlib
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from pnpscale.config.cli import parse
from pnpscale.config.pretrain import PretrainConfig
from pnpscale.config.train import SenConfig, TrainConfig
from pnpscale.engine.process import joined
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.inputs.combined import Inputs
from pnpscale.inputs.images import ImageTokenizer
from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import Operator, parameter_shapes
from pnpscale.objectives.supervised import Supervised
from pnpscale.run.job import prepare
from pnpscale.sen.budget import starting_architecture
from pnpscale.tasks import TASKS
from tests.pretend_gpu import pretend_gpu

ROLES = ("value", "exp_avg", "exp_avg_sq")
SMALL = [
    "model.stem_width=6",
    "model.token_width=20",
    "train.batch_size=13",
    "precision=fp32",
    "train.log_every=1",
    "run.report=false",
    "model.backbone=none",
    "folds=1",
]
# Every validation is a plateau and no prune is refused, so that a short run makes both kinds of edit.
EAGER = [
    "sen.min_gain=1",
    "sen.patience=1",
    "sen.prune_below=0.99",
    "sen.prune_tolerance=9",
    "sen.interval=4",
]
SHORT = [*EAGER, "train.steps=7", "sen.interval=2"]  # edits at step 4
_lifetime = contextlib.ExitStack()


class Ranks:
    """Processes that stay in one process group, since importing DeepSpeed takes longer than most tests."""

    def __init__(self, count, folder, gpu=None):
        """`gpu` is a card's number, or "pretend"."""
        context = multiprocessing.get_context("spawn")
        self.pools = [
            ProcessPoolExecutor(1, context, _join, (f"file://{folder}/rendezvous", rank, count, 1, gpu))
            for rank in range(count)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()

    def run(self, function, *arguments):
        """Call `function` on every rank, and return their results."""
        futures = [pool.submit(function, *arguments) for pool in self.pools]
        return [future.result(timeout=300) for future in futures]

    def train(self, data, folder, *arguments, command="train"):
        self.run(_train, job(data, folder, *arguments, command=command))
        return folder


def _join(rendezvous, rank, count, threads, gpu):
    _lifetime.enter_context(joined(rendezvous, rank, count, threads, None if gpu == "pretend" else gpu))
    if gpu == "pretend":
        _lifetime.enter_context(pretend_gpu())


def _train(job):
    from pnpscale.engine.loop import train

    train(job)


def config(*arguments, command="train"):
    return parse(
        command,
        TrainConfig if command == "train" else PretrainConfig,
        [*(key for key in SMALL if command == "train" or key != "folds=1"), *arguments],
    )


def job(data, folder, *arguments, command="train"):
    return prepare(config(f"data.path={data}", f"run.dir={folder}", *arguments, command=command), time.time())


def architecture(task="classify", size=20, channels=1, widths=(6, 20, 2), **sen):
    images = ImageTokenizer([size] * 2 if isinstance(size, int) else size, channels)
    return starting_architecture(SenConfig(**sen), Architecture(TASKS[task](), {"images": images}, *widths))


def objective(shape):
    return Supervised(type(shape.task).losses)


def reader_of(dataset, split, with_masks=False):
    return TASKS["segment" if with_masks else "classify"]().reader(
        dataset, split, Inputs(dataset.preprocessing)
    )


def held_out(bundle, dataset, split, batch_size):
    return HeldOut(
        {split: bundle.task.reader(dataset, split, bundle.inputs)}, bundle.task, bundle.inputs, batch_size
    )


def augmented(reader, config):
    """As `training_batches` takes it, for a model of the images' own shape."""
    inputs, own = Inputs(reader.dataset.preprocessing), reader.dataset.preprocessing
    task = TASKS["segment" if len(reader.decoders) > len(inputs) else "classify"]()
    shape = architecture(task.name, own.shape, own.channels)
    return partial(task.training_batch, partial(inputs.augmented, config, len(reader)), shape)


def tensors(snapshot, role="value"):
    return {name: snapshot.read(name, role).cpu().clone() for name in parameter_shapes(snapshot.architecture)}


def model_of(snapshot):
    model = Operator(snapshot.architecture)
    model.load_state_dict(tensors(snapshot))
    return model


def random_batch(shape, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    own = shape.tokenizers["images"]
    images = torch.randn(count, *own.shape, own.channels, generator=generator)
    labels = torch.randint(2, images.shape[: 1 if shape.task.name == "classify" else 3], generator=generator)
    return {"images": images, "labels": labels.byte()}


def part(batch, rows):
    return {name: tensor[rows] for name, tensor in batch.items()}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(folder):
    return [line["loss"] for line in lines(folder / "metrics.jsonl")]


def edits_made(folder):
    made = (edit for edit in lines(folder / "edits.jsonl") if edit["action"] != "skip")
    return [(edit["step"], edit["layer"], edit["action"], edit["groups"]) for edit in made]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())
