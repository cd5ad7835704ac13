"""Images through a frozen encoder. Each has a few fixed views, so that its work on them can be kept."""

import dataclasses
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pnpscale.config.train import AugmentConfig, TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Preprocessing
from pnpscale.data.record_cache import RecordCache
from pnpscale.inputs.augment import DRAWS, augment
from pnpscale.inputs.images import Images, ImageTokenizer
from pnpscale.model.architecture import Architecture, Layer, Parts, Shape
from pnpscale.model.encoder import Encoder, EncoderPlan

RATE, LENGTH = 1e-3, 500  # for one answer per image
EXACT = -1000  # views from here down are in fp32
AT_ONCE = 8  # images, since a CPU is fastest within its cache
KEPT_BYTES = 2**30
CHANGED_CASES = 32  # since a changed image cannot come from the cache


class EncodedImages(Images):
    """A batch also has `features`. `use` must have been called before any is made."""

    module: Encoder
    cached, most_changed = True, CHANGED_CASES

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self.plan = EncoderPlan(**preprocessing.encoder or {})
        self._cache: RecordCache | None = None

    def use(
        self,
        weights: dict[str, Tensor],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        cache: RecordCache | None = None,
        first_test: int = 0,
    ) -> None:
        """The cache is filled in `dtype`. From `first_test` on, cases are in fp32, as `predict` has them."""
        self.module = Encoder(self.plan, weights).to(device)
        self._fast = self.module if dtype == torch.float32 else Encoder(self.plan, weights).to(device, dtype)
        self._cache, self._first_test = cache, first_test

    def keep_encoded(self) -> None:
        if not (self.plan.dense or self.module.statistics.is_cuda):
            self._cache = RecordCache(uuid.uuid4().hex, most_bytes=KEPT_BYTES)

    def tokenizer(self, config: TrainConfig, backbone: str | None) -> "FeatureTokenizer":
        images, (_, width) = super().tokenizer(config, None), self.plan.outputs
        return FeatureTokenizer(
            images.shape,
            images.channels,
            None,
            self.plan.grid if self.plan.dense else [1, 1],
            width,
            self.plan.width,
        )

    def augmented(
        self, batch: Batch, draws: Draws, config: AugmentConfig, tokenizer: ImageTokenizer, cases: int
    ) -> Batch:
        views = (draws(1)[:, 0].abs() * config.views).long().clamp_max(config.views - 1)

        def made(rows: Tensor | slice) -> Tensor:
            return self.of_views(batch["images"][rows], batch["cases"][rows], views[rows], config, tokenizer)

        features = self._kept(batch["cases"], views, made, torch.float16).float()
        if self.plan.dense:
            fixed = _fixed_draws(batch["cases"], views)
            return super().augmented(batch, lambda _: fixed, config, tokenizer, cases) | {
                "features": features
            }
        # A feature goes from all regions at once, since they would stand in for each other.
        shown = (
            draws(self.plan.token_width if self.plan.regions else features.shape[2]).abs()
            >= config.feature_dropout
        )
        return {name: batch[name] for name in batch if name != "images"} | {
            "features": (features.view(len(shown), -1, shown.shape[1]) * shown[:, None]).view_as(features)
        }

    def of_views(
        self, stored: Tensor, cases: Tensor, views: Tensor, config: AugmentConfig, tokenizer: Any
    ) -> Tensor:
        """The features of one view of each image, as the cache holds them."""
        return self._fast(
            augment(stored, None, _fixed_draws(cases, views), config, tokenizer.shape)[0]
        ).half()

    def encoded(self, batch: Batch, piece: int) -> Batch:
        if "cases" not in batch:
            return batch | {"features": _in_parts(self._fast, batch["images"])}
        cases, images = batch["cases"], batch["images"]
        if not self._cache or cases[0] >= self._first_test:
            exact = self._kept(
                cases,
                torch.full_like(cases, EXACT - piece),
                lambda rows: self.module(images[rows]),
                torch.float32,
            )
            return batch | {"features": exact}
        views = torch.full_like(cases, 0 if list(images.shape[1:3]) == self._own.shape else -1 - piece)
        return batch | {
            "features": self._kept(
                cases, views, lambda rows: self._fast(images[rows]).half(), torch.float16
            ).float()
        }

    def normalised(self, batch: Batch) -> Batch:
        return super().normalised(batch) if "images" in batch else batch

    def _kept(
        self, cases: Tensor, views: Tensor, make: Callable[[Tensor | slice], Tensor], dtype: torch.dtype
    ) -> Tensor:
        if not self._cache:
            return make(slice(None))
        features = torch.empty(len(cases), *self.plan.outputs, dtype=dtype)
        keys = list(zip(views.tolist(), cases.tolist(), strict=True))
        missing = [at for at, key in enumerate(keys) if not self._cache.get(*key, features[at].numpy())]
        for rows in torch.tensor(missing).split(AT_ONCE) if missing else ():
            features[rows] = make(rows)
            for at in rows.tolist():
                self._cache.put(keys[at][0], keys[at][1], features[at].numpy())
        return features


def _in_parts(encoder: Encoder, images: Tensor) -> Tensor:
    if images.is_cuda or torch.compiler.is_exporting():
        return encoder(images)
    return torch.cat(list(map(encoder, images.split(AT_ONCE))))


def _fixed_draws(cases: Tensor, views: Tensor) -> Tensor:
    """A hash of both. The first view is the image as it is."""
    state = (cases * 1009 + views)[:, None] * DRAWS + torch.arange(DRAWS, device=cases.device)
    for _ in range(3):
        state = ((state ^ (state >> 16)) & 0xFFFFFFFF) * 0x45D9F3B
    return torch.where(views[:, None] > 0, (state >> 16 & 0xFFFF) / 2**15 - 1, 1e-9)


@dataclass(frozen=True)
class FeatureTokenizer(ImageTokenizer):
    """For masks it also learns convolutions, at the scales that are finer than the encoder's."""

    grid: Shape = dataclasses.field(default_factory=list)
    width: int = 0
    depth_width: int = 0  # of what one depth gives

    @cached_property
    def grids(self) -> list[Shape]:
        halved = ([-(-side // 2**stage) for side in self.shape] for stage in range(1, 12))
        finer = [grid for at, grid in enumerate(halved) if not at or grid[0] > 1.4 * self.grid[0]]
        return [*finer, self.grid] if self.grid != [1, 1] else [self.grid]

    def maps(self, model: Architecture) -> list[tuple[Shape, int]]:
        return [*super().maps(model)[:-1], (self.grid, model.token_width)]

    def layers(self, model: Architecture) -> dict[str, Layer]:
        layers, last = super().layers(model), len(self.grids) - 1
        del layers[f"down{last}"], layers[f"refine{last}"]
        return layers | {"projection": dataclasses.replace(layers["projection"], inputs=self.width)}

    def __call__(self, model: Parts, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        pictured, maps = batch["pictured"][:, None] if "pictured" in batch else None, list[Tensor]()
        for stage in range(len(self.grids) - 1):
            maps.append(
                model.through(maps[-1] if maps else batch["images"], f"down{stage}", f"refine{stage}")
            )
        tokens = model.through(batch["features"], "projection", present=pictured) + model.get_parameter(
            "position"
        )
        return tokens, [*maps, tokens.unflatten(1, self.grid)]

    def traits(self, batch: Batch, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Of the earliest depth, which sees how an image looks and hardly what it shows."""
        return super().traits(batch, [batch["features"][:, None, :, : self.depth_width]])

    def input_bytes(self, stored: Shape | None = None) -> tuple[int, int]:
        held, copies = super().input_bytes(stored)
        return held, copies + 12 * self.tokens * self.width

    def recipe(self, usual: tuple[float, int], frozen: bool) -> tuple[float, int]:
        return usual if self.learns_convolutions else (RATE, LENGTH)

    @property
    def learns_convolutions(self) -> bool:
        return len(self.grids) > 1
