"""Running the engine's model over a held-out split, without training."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from pnpscale import ranks
from pnpscale.data.batches import evaluation_batches
from pnpscale.data.reader import SplitReader
from pnpscale.engine.scoring import Scores, score_images, score_pixels
from pnpscale.engine.zero import Engine
from pnpscale.job import Job
from pnpscale.model.operator import normalise
from pnpscale.model.tiles import tiled_logits, windows
from pnpscale.sen.utility import Utilities, measure_utilities, silenced


class Evaluation:
    def __init__(self, job: Job, split: str) -> None:
        self._job = job
        self._reader = SplitReader(job.dataset, split, with_masks=job.task == "segment")

    @torch.no_grad()
    def score(self, engine: Engine, for_band: bool = False) -> Scores:
        batches = self._batches(engine, len(self._reader))
        outputs = (
            (numbers, tiled_logits(engine.model, images), labels) for numbers, images, labels in batches
        )
        labels, groups = self._reader.index["label"], self._reader.index["group"]
        if self._job.task == "segment":
            return score_pixels(outputs, labels, groups, with_bins=for_band)
        return score_images(outputs, labels, groups)

    def loss_without(self, engine: Engine, groups: Mapping[str, list[int]]) -> float:
        with silenced(engine.model, groups):
            return self.score(engine).watched_loss

    def utilities(self, engine: Engine) -> dict[str, Utilities]:
        config = self._job.config.sen
        tiles = windows(self._job.dataset.preprocessing.size, engine.architecture.size)
        batches = (
            (images[tile], labels[tile[: labels.ndim]])
            for _, images, labels in self._batches(engine, -(-config.utility_samples // len(tiles)))
            for tile in tiles
        )
        return measure_utilities(engine.model, batches, config.lambda_bg)

    def _batches(self, engine: Engine, most: int) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        job, count = self._job, len(self._reader)
        samples = np.linspace(0, count - 1, min(most, count)).round().astype(np.int64)
        batch_size = job.samples_at_once(ranks.count())
        for numbers, images, labels in evaluation_batches(
            self._reader,
            samples,
            batch_size=batch_size,
            rank=ranks.rank(),
            ranks=ranks.count(),
            device=ranks.device(),
        ):
            yield numbers, normalise(images, job.dataset.preprocessing).to(engine.dtype), labels
