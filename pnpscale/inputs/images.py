"""Images as an input, and the convolutions or the backbone that make tokens of them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pnpscale.config.train import AugmentConfig, TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.data.reader import Arrays, stored_array
from pnpscale.decode.files import SourceFile
from pnpscale.decode.images import load_image
from pnpscale.decode.tables import TABLE_SUFFIXES
from pnpscale.inputs.augment import DRAWS, IMAGE_CHANGES, augment
from pnpscale.inputs.base import Case, Change, Input
from pnpscale.inputs.cases import image_cases, images_among
from pnpscale.inputs.image_traits import FIXED_TRAITS, fixed_traits, learned_traits
from pnpscale.inputs.occlusion import Falls, evidence_map
from pnpscale.model import backbones
from pnpscale.model.architecture import Architecture, Backbone, Layer, Parts, Shape, Tokenizer
from pnpscale.render.pictures import case_picture, data_url, evidence_picture
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate

MOST_TOKENS = 49  # the tokenizer halves the image until it has at most so many
PIXEL_BYTES, CHANNEL_BYTES = 32, 16  # of the copies and indexes that augmenting, or judging a mask, makes
BACKBONE_RATE, BACKBONE_LENGTH = 5e-4, 500  # a pretrained backbone has little left to learn


class Images(Input):
    """A batch has `images`, with channels last. Beside other inputs, `pictured` tells who has one."""

    kind, member, token_width, other_traits = "images", "image", 128, "the images' look"
    loads_in_threads = has_maps = True

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._own, self._optional = preprocessing, bool(preprocessing.rows)
        self.settings = preprocessing.scale
        self._shape = (*preprocessing.shape, preprocessing.channels)
        self.layout = [("images", "u1", self._shape), *([("pictured", "?", ())] if self._optional else [])]
        self.modalities, self.trait_names, self.cost = ["image"], [], math.prod(preprocessing.shape)

    def tokenizer(self, config: TrainConfig, backbone: str | None) -> "ImageTokenizer":
        shape, channels = [config.data.crop] * 2 if config.data.crop else self._own.shape, self._own.channels
        return ImageTokenizer(
            shape, channels, backbones.describe(backbone, tuple(shape), channels) if backbone else None
        )

    def for_model(
        self, own: Preprocessing, origin: Preprocessing | None, tokenizer: Tokenizer
    ) -> Preprocessing:
        if origin and origin.channels and len(origin.shape) != len(own.shape):
            raise UserError("init= cannot lead from images to volumes, nor the other way.")
        if origin and origin.channels not in (0, own.channels):
            raise UserError(
                f"{own.channels}-channel data does not fit init. Pack it with channels={origin.channels}."
            )
        scaling = origin if origin and origin.channels else tokenizer.backbone or own
        return dataclasses.replace(own, mean=scaling.mean, std=scaling.std)

    def check_fit(self, dataset: Dataset, splits: list[str]) -> None:
        own, packed = self._own, dataset.preprocessing
        if (packed.shape, packed.channels) != (own.shape, own.channels):
            size = own.shape[0] if len(set(own.shape)) == 1 else str(own.shape).replace(" ", "")
            raise UserError(
                f"{dataset.root} does not fit the model. Pack it with size={size} channels={own.channels}."
            )
        if (
            packed.scale
            and own.scale != packed.scale
            and not (own.scale and own.scale.by_depth and packed.scale.by_depth)
        ):
            wanted = f"[{own.scale.black!r},{own.scale.white!r}]" if own.scale else "each"
            raise UserError(
                f"{dataset.root} is on another scale than the model. Pack it with intensity={wanted}."
            )
        if not self._optional and not all(dataset.index(split)["image"]["size"].all() for split in splits):
            raise UserError(f"The model takes images alone, and some cases in {dataset.root} have none.")

    def decode(self, content: memoryview, dataset: Dataset) -> Arrays:
        if not content:
            return {"images": np.zeros(self._shape, np.uint8), "pictured": np.array(False)}
        if dataset.foreign:
            return self._read(bytes(content))
        return {"images": stored_array(content, self._shape), "pictured": np.array(True)}

    def cases(self, given: Any, decimal: str | None) -> Iterator[Case]:
        return image_cases(given)

    def among(self, files: list[SourceFile], source: str) -> tuple[Any, list[SourceFile]]:
        return (
            (locate(source), []) if source.lower().endswith(TABLE_SUFFIXES) else images_among(files, source)
        )

    def load(self, case: Case) -> Arrays:
        if case.image is None:
            return {}
        return self._read(case.image.read() if isinstance(case.image, SourceFile) else case.image)

    def _read(self, image: bytes | np.ndarray) -> Arrays:
        pixels, shape = load_image(image, self._own.shape, self._own.channels, self._own.scale)
        return {"images": pixels, "pictured": np.array(True), "shape": np.array(shape)}

    def augmented(
        self, batch: Batch, draws: Draws, config: AugmentConfig, tokenizer: "ImageTokenizer", cases: int
    ) -> Batch:
        """Any `masks` move with the images."""
        images, masks = augment(batch["images"], batch.get("masks"), draws(DRAWS), config, tokenizer.shape)
        return batch | {"images": images} | ({} if masks is None else {"labels": masks})

    def scaled(self, batch: Batch) -> Batch:
        return batch | {"images": batch["images"] / 255}

    def normalised(self, batch: Batch) -> Batch:
        mean, std = torch.tensor([self._own.mean, self._own.std]).to(
            batch["images"].device, non_blocking=True
        )
        return batch | {"images": (batch["images"] - mean) / std}

    def present(self, batch: Batch) -> dict[str, Tensor]:
        return {"image": batch["pictured"]} if self._optional else {}

    def without(self, batch: Batch, modality: str, cases: Tensor) -> Batch:
        return batch | {"pictured": batch["pictured"] & ~cases}

    def changes(self) -> dict[str, Change]:
        def changed(change: Callable[..., Tensor], batch: Batch, numbers: np.ndarray) -> Batch:
            return batch | {"images": change(batch["images"], numbers)}

        return {name: partial(changed, change) for name, change in IMAGE_CHANGES.items()}

    def explained(self, falls: Falls, case: Batch, windows: int) -> list[dict[str, Any]]:
        each = []
        for evidence in evidence_map(falls, case, windows):
            own = self.excerpt({"images": case["images"][0], "map": evidence})
            picture = evidence_picture(own["images"].cpu().numpy(), own["map"].cpu().numpy())
            each.append({"map": evidence.cpu().numpy(), "map_picture": picture})
        return each if case.get("pictured", True) else []

    def shown(self, case: Arrays) -> dict[str, str]:
        if not case.get("pictured", True):
            return {}
        picture = case_picture(case["images"], case.get("truth"), case.get("decisions"))
        return {"picture": picture} | (
            {"map": data_url(case["map_picture"])} if "map_picture" in case else {}
        )


@dataclass(frozen=True)
class ImageTokenizer(Tokenizer):
    shape: Shape
    channels: int
    backbone: Backbone | None = None

    @cached_property
    def grids(self) -> list[Shape]:
        """Of the feature map after each stage."""
        grids = [[-(-side // 2) for side in self.shape]]
        while math.prod(grids[-1]) > MOST_TOKENS:
            grids.append([-(-side // 2) for side in grids[-1]])
        return self.backbone.grids if self.backbone else grids

    @property
    def tokens(self) -> int:
        return math.prod(self.grids[-1])

    def maps(self, model: Architecture) -> list[tuple[Shape, int]]:
        own = [min(model.stem_width * 2**stage, model.token_width) for stage in range(len(self.grids))]
        return list(zip(self.grids, self.backbone.widths if self.backbone else own, strict=True))

    def layers(self, model: Architecture) -> dict[str, Layer]:
        layers, before, token = {}, self.channels, model.token_width
        for stage, (grid, width) in enumerate([] if self.backbone else self.maps(model)):
            down = layers[f"down{stage}"] = Layer(
                "tokenizer", before, width, width // 2, math.prod(grid), kernel=3, stride=2, axes=len(grid)
            )
            layers[f"refine{stage}"] = dataclasses.replace(
                down, inputs=width, stride=1, residual=True, follows=f"down{stage}"
            )
            before = width
        return layers | {
            "projection": Layer("projection", self.maps(model)[-1][1], token, token // 2, self.tokens)
        }

    def ungated(self, width: int) -> dict[str, tuple[int, ...]]:
        return {"position": (self.tokens, width)}

    def modules(self) -> dict[str, nn.Module]:
        return (
            {"backbone": backbones.build(self.backbone.name, self.shape, self.channels)}
            if self.backbone
            else {}
        )

    def pretrained(self, file: str | None) -> dict[str, Tensor]:
        return (
            backbones.pretrained_weights(self.backbone.name, self.shape, self.channels, file)
            if self.backbone
            else {}
        )

    def __call__(self, model: Parts, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        x, pictured = batch["images"], batch["pictured"][:, None] if "pictured" in batch else None
        maps = backbones.feature_maps(model.get_submodule("backbone"), x) if self.backbone else []
        for stage in range(len(maps), len(self.grids)):
            maps.append(x := model.through(x, f"down{stage}", f"refine{stage}", present=pictured))
        position: Tensor = model.get_parameter("position")
        if (grid := list(maps[-1].shape[1:-1])) != self.grids[-1]:  # pretraining's small crops
            position = (
                functional.adaptive_avg_pool2d(position.T.unflatten(1, self.grids[-1]), (grid[0], grid[1]))
                .flatten(1)
                .T
            )
        return model.through(maps[-1].flatten(1, -2), "projection", present=pictured) + position, maps

    def present(self, batch: Batch) -> list[Tensor]:
        return [batch["pictured"][:, None].expand(-1, self.tokens)] if "pictured" in batch else []

    def traits(self, batch: Batch, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        own = [learned_traits(batch["images"], maps), fixed_traits(batch["images"].float().mean(3)[:, None])]
        if "pictured" in batch:
            own = [each.masked_fill(~batch["pictured"][:, None], torch.nan) for each in own]
        return own[:1], own[1:], []

    @property
    def trait_counts(self) -> tuple[int, int]:
        return FIXED_TRAITS, 0

    def input_bytes(self, stored: Shape | None = None) -> tuple[int, int]:
        pixels = math.prod(stored or self.shape)
        return pixels * (self.channels + 1), pixels * (PIXEL_BYTES + CHANNEL_BYTES * self.channels)

    def recipe(self, usual: tuple[float, int], frozen: bool) -> tuple[float, int]:
        return (usual[0] if frozen else BACKBONE_RATE, BACKBONE_LENGTH) if self.backbone else usual

    @property
    def learns_convolutions(self) -> bool:
        return not self.backbone
