"""A job as tensors: its first snapshot, and its batches. The command itself never waits to import torch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pnpscale import ranks
from pnpscale.data.batches import Batch, training_batches
from pnpscale.data.order import share
from pnpscale.data.subset import Subset
from pnpscale.job import Job
from pnpscale.model.backbones import pretrained_weights
from pnpscale.model.bundle import as_tensors
from pnpscale.model.description import read_arrays
from pnpscale.model.operator import model_inputs
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.sen.edits import Edit, edited
from pnpscale.storage import locate


def starting_snapshot(job: Job) -> Snapshot:
    """Groups and blocks that are added to an earlier model do not change its output."""
    start, model, seed = job.start, job.architecture, job.config.seed
    residual = [name for name, layer in model.layers.items() if layer.residual and start.origin]
    kept = {name: start.inherited.groups.get(name, []) for name in (*start.carried, *residual)}
    before = model.with_groups(model.groups | kept)
    added = (Edit(name, "grow", ids[before.count(name) :], "") for name, ids in model.groups.items())
    return edited(first_snapshot(before, seed, -job.prior_shift, _carried_weights(job)), added, seed)


def _carried_weights(job: Job) -> dict[str, Tensor]:
    if job.config.init:
        saved = as_tensors(read_arrays(locate(job.config.init)))
        return {name: tensor for name, tensor in saved.items() if name.partition(".")[0] in job.start.carried}
    return (
        pretrained_weights(job.architecture, job.config.model.backbone_file)
        if job.architecture.backbone
        else {}
    )


def batches(job: Job, reader: Subset, steps: range, dtype: torch.dtype) -> Iterator[Batch]:
    """This rank's share of each step's batch, ready for the model."""
    augmented = training_batches(
        reader,
        steps,
        batch_size=job.batch_size,
        seed=job.config.seed,
        slots=share(job.batch_size, ranks.rank(), ranks.count()),
        augmentation=job.config.augment,
        size=job.architecture.size,
        device=ranks.device(),
        crops=job.crops,
    )
    return (model_inputs(batch, reader.preprocessing, dtype) for batch in augmented)
