"""A job as tensors: its first snapshot, and its batches."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from pnpscale.data.batches import Batch, Draws, training_batches
from pnpscale.data.order import nth_part
from pnpscale.data.subset import Subset
from pnpscale.deploy.bundle import as_tensors
from pnpscale.deploy.description import read_arrays
from pnpscale.model.architecture import Tokenizer
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.run.job import Job
from pnpscale.sen.edits import Edit, edited
from pnpscale.system import ranks
from pnpscale.system.storage import locate


def starting_snapshot(job: Job) -> Snapshot:
    """Groups and blocks that are added to an earlier model do not change its output."""
    start, model, seed = job.start, job.architecture, job.config.seed
    residual = [name for name, layer in model.layers.items() if layer.residual and start.origin]
    kept = {name: start.inherited.groups.get(name, []) for name in (*start.carried, *residual)}
    before = model.with_groups(model.groups | kept)
    added = (Edit(name, "grow", ids[before.count(name) :], "") for name, ids in model.groups.items())
    return edited(
        first_snapshot(before, seed, -job.task.prior_shift(job.config, job.counts), _carried_weights(job)),
        added,
        seed,
    )


def _carried_weights(job: Job) -> dict[str, Tensor]:
    if job.config.init:
        saved = as_tensors(read_arrays(locate(job.config.init)))
        return {name: tensor for name, tensor in saved.items() if name.partition(".")[0] in job.start.carried}
    own = (each.pretrained(job.config.model.backbone_file) for each in job.architecture.tokenizers.values())
    return {name: tensor for weights in own for name, tensor in weights.items()}


def batches(job: Job, reader: Subset, steps: range, dtype: torch.dtype) -> Iterator[Batch]:
    """This rank's share of each step's batch, ready for the model."""
    inputs = job.start.inputs

    def view(batch: Batch, draws: Draws, tokenizers: Mapping[str, Tokenizer]) -> Batch:
        return inputs.normalised(
            inputs.augmented(job.config.augment, len(reader), batch, draws, tokenizers), dtype
        )

    return training_batches(
        reader,
        steps,
        partial(job.task.training_batch, view, job.architecture),
        batch_size=job.batch_size,
        seed=job.config.seed,
        slots=nth_part(job.batch_size, ranks.rank(), ranks.count()),
        device=ranks.device(),
    )
