"""Features without labels. The axis of questions holds an embedding, or a score for each prototype."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.config.pretrain import VIEWS, PretrainConfig
from pnpscale.config.train import TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset
from pnpscale.inputs.images import ImageTokenizer
from pnpscale.model.architecture import Architecture, Layer, Parts, Tokenizer
from pnpscale.objectives.objective import Objective
from pnpscale.objectives.self_supervised import CROPS, Dino, Sigreg
from pnpscale.system.errors import UserError
from pnpscale.tasks.base import Task, View

EMBEDDING = 64  # the width of what a self-supervised objective sees


@dataclass(frozen=True)
class Pretrain(Task):
    name: str = "pretrain"
    prototypes: int = 0  # DINO's classes. With them comes a teacher.
    crops: int = 0

    activity, labelled = "Pretraining", False
    recipes: ClassVar = {"muon": (5e-3, 1600), "adamw": (1e-3, 1600)}

    @classmethod
    def configured(cls, config: TrainConfig, tokenizers: Mapping[str, Tokenizer]) -> "Pretrain":
        """A backbone may take no other size, and a row has no crops."""
        ssl = cast(PretrainConfig, config).ssl
        any_size = all(each.learns_convolutions for each in tokenizers.values())
        return cls(prototypes=ssl.prototypes if ssl.kind == "dino" else 0, crops=ssl.crops if any_size else 0)

    def layers(self, model: Architecture) -> dict[str, Layer]:
        return {"projector": Layer("head", model.token_width, EMBEDDING, model.token_width, 1)}

    @property
    def ungated(self) -> dict[str, tuple[int, ...]]:
        return {"prototypes": (self.prototypes, EMBEDDING)} if self.prototypes else {}

    @property
    def has_teacher(self) -> bool:
        return bool(self.prototypes)

    def __call__(self, model: Parts, tokens: Tensor, pooled: Tensor, maps: list[Tensor]) -> Tensor:
        embedding = model.through(pooled, "projector")
        if not self.prototypes:
            return embedding
        return functional.linear(
            functional.normalize(embedding), functional.normalize(model.get_parameter("prototypes"))
        )

    def check(self, config: TrainConfig, dataset: Dataset) -> None:
        ssl = cast(PretrainConfig, config).ssl
        if dataset.preprocessing.volume:
            raise UserError("pretrain takes images and rows, and no volumes.")
        if config.data.crop:
            raise UserError("data.crop is for segmentation.")
        if config.sen.utility == "semantic":
            raise UserError("Semantic utility needs labels. To pretrain, use sen=gradient or sen=fixed.")
        if config.train.accumulation > 1 and (ssl.repulsion or ssl.kind == "sigreg"):
            raise UserError(
                "Repulsion compares all cases of a batch at once, so train.accumulation must be 1. "
                "To save memory, set train.recompute=true or add workers."
            )

    def objective(
        self,
        config: TrainConfig,
        counts: list[int],
        steps: range,
        batch_size: int,
        state: dict[str, list[float]],
    ) -> Objective:
        run = cast(PretrainConfig, config).ssl, steps.stop, batch_size, steps.start
        return Dino(*run, state) if self.prototypes else Sigreg(*run)

    def training_batch(self, view: View, model: Architecture, batch: Batch, draws: Draws) -> Batch:
        """With an axis of views second."""

        def stacked(count: int, tokenizers: Mapping[str, Tokenizer], prefix: str) -> Batch:
            views = [view(batch, draws, tokenizers) for _ in range(count)]
            return {
                prefix + name: torch.stack([each[name] for each in views], 1)
                for name in views[0]
                if name != "labels"
            }

        whole = stacked(VIEWS, model.tokenizers, "")
        if not self.crops:
            return whole
        images = cast(ImageTokenizer, model.tokenizers["images"])
        small = dataclasses.replace(images, shape=[side // 2 for side in images.shape])
        return whole | stacked(self.crops, {"images": small}, CROPS)

    @property
    def views(self) -> tuple[float, int]:
        """A crop is taken to cost a quarter of a view."""
        return VIEWS + self.crops / 4, VIEWS * self.has_teacher
