"""f = h ∘ POOL ∘ (ATT ∘ GMLP)^K ∘ T, with a decoder in place of POOL for segmentation."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pnpscale.data.batches import Batch
from pnpscale.data.dataset import Preprocessing
from pnpscale.data.encoding import FIRST_UNKNOWN
from pnpscale.data.modalities import present_tokens
from pnpscale.model import backbones
from pnpscale.model.architecture import Architecture
from pnpscale.model.traits import traits_of
from pnpscale.model.units import GatedUnit, Present, unit_type


class Outputs(NamedTuple):
    logits: Tensor  # per case or pixel. In pretraining, a score per prototype or else the embedding.
    features: Tensor  # the pooled tokens
    traits: Tensor  # what familiarity is judged by; empty unless asked for


class Operator(nn.Module):
    def __init__(self, architecture: Architecture, recompute: bool = False) -> None:
        """With `recompute`, each gated layer keeps only its input for the backward pass."""
        super().__init__()
        self.architecture, self.recompute = architecture, recompute
        if backbone := architecture.backbone:
            self.backbone = backbones.build(backbone.name, architecture.size, architecture.channels)
        self.units: dict[str, GatedUnit] = {}
        for name, ids in architecture.groups.items():
            layer = architecture.layers[name]
            self.units[name] = unit_type(layer)(layer, len(ids))
            self.add_module(name, self.units[name])
        for name, shape in architecture.ungated.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        for name, parameter in self.named_parameters():
            if name.partition(".")[0] in architecture.frozen:
                parameter.requires_grad_(False)

    position: Tensor
    symbols: Tensor
    slots: Tensor
    prototypes: Tensor
    bias: Tensor

    def forward(self, batch: Batch, with_traits: bool = False) -> Outputs:
        """`batch` has been through `model_inputs`."""
        maps, parts = [], []
        if "images" in batch:
            pictured = batch["pictured"][:, None] if "pictured" in batch else None
            maps = self._feature_maps(batch["images"], pictured)
            parts.append(self._image_tokens(maps[-1], pictured))
        if "symbols" in batch:
            parts.append(self._row_tokens(batch["symbols"], batch["values"]))
        tokens = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        present, weights = self._pooling(batch)
        for block in range(self.architecture.depth):
            tokens = self._through(tokens, f"gmlp{block}", f"attention{block}", present=present)
        features = tokens.mean(1) if weights is None else (tokens * weights[..., None].to(tokens)).sum(1)
        if self.architecture.task == "segment":
            logits = self._decode(tokens.unflatten(1, maps[-1].shape[1:3]), maps) + self.bias
        elif self.architecture.task == "classify":
            logits = self._through(features, "head")[:, 0] + self.bias
        else:
            logits = self._embed(features)
        traits = traits_of(self.architecture, batch, maps) if with_traits else features[:, :0].detach()
        return Outputs(logits, features, traits)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def _feature_maps(self, x: Tensor, pictured: Present) -> list[Tensor]:
        if self.architecture.backbone:
            return backbones.feature_maps(self.backbone, x)
        maps = []
        for stage in range(len(self.architecture.sides)):
            x = self._through(x, f"down{stage}", f"refine{stage}", present=pictured)
            maps.append(x)
        return maps

    def _image_tokens(self, coarsest: Tensor, pictured: Present) -> Tensor:
        position, side = self.position, self.architecture.sides[-1]
        if coarsest.shape[1] != side:  # pretraining's small crops
            grid = functional.adaptive_avg_pool2d(position.T.unflatten(1, (side, side)), coarsest.shape[1])
            position = grid.flatten(1).T
        return self._through(coarsest.flatten(1, 2), "projection", present=pictured) + position

    def _row_tokens(self, symbols: Tensor, values: Tensor) -> Tensor:
        """A slot's vector is a number's direction, or a word's position."""
        fields = self.architecture.rows.fields if self.architecture.rows else 0
        values = values * (symbols >= FIRST_UNKNOWN + fields)
        embedded = (
            functional.embedding(symbols, self.symbols) + values[..., None] * self.slots[: values.shape[1]]
        )
        return self._through(embedded, "row_projection", present=symbols > 0)

    def _pooling(self, batch: Batch) -> tuple[Present, Tensor | None]:
        """Which tokens are there, and their weights. Modalities weigh alike, whatever their lengths."""
        if not (rows := self.architecture.rows):
            return None, None
        masks = list(present_tokens(batch, rows.fields, self.architecture.image_tokens).values())
        shares = torch.cat([mask / mask.sum(1, keepdim=True).clamp_min(1) for mask in masks], 1)
        return torch.cat(masks, 1), shares / shares.sum(1, keepdim=True).clamp_min(1)

    def _embed(self, features: Tensor) -> Tensor:
        embedding = self._through(features, "projector")
        if not self.architecture.prototypes:
            return embedding
        return functional.linear(functional.normalize(embedding), functional.normalize(self.prototypes))

    def _decode(self, x: Tensor, skips: list[Tensor]) -> Tensor:
        x, size = self._through(x, f"up{len(skips) - 1}"), self.architecture.size
        for stage in reversed(range(len(skips) - 1)):
            enlarged = functional.interpolate(x.permute(0, 3, 1, 2), skips[stage].shape[1:3], mode="nearest")
            x = self._through(enlarged.permute(0, 2, 3, 1) + skips[stage], f"up{stage}")
        logits = functional.pixel_shuffle(self._through(x, "head").permute(0, 3, 1, 2), 2)
        if logits.shape[-1] < size:  # a backbone's finest map may be coarser than half the image
            logits = functional.interpolate(logits, (size, size), mode="bilinear")
        return logits[:, 0, :size, :size]

    def _through(self, x: Tensor, *layers: str, present: Present = None) -> Tensor:
        for name in layers:
            if unit := self.units.get(name):
                again = self.recompute and torch.is_grad_enabled()
                x = (
                    checkpoint(unit, x, present, use_reentrant=False, preserve_rng_state=False)
                    if again
                    else unit(x, present)
                )
        return x


def blank(architecture: Architecture) -> Operator:
    """A model with shapes but no storage."""
    with torch.device("meta"):
        return Operator(architecture)


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in blank(architecture).named_parameters()}


def initial_value(name: str, shape: torch.Size, *seed: int) -> Tensor:
    """A tensor's starting value, which depends on its name and the seed alone."""
    role = name.rpartition(".")[2]
    if role in ("bias", "gate", "scale"):
        return torch.zeros(shape) if role == "bias" else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {seed}".encode()))
    deviation = 0.02 if role in ("position", "symbols", "slots") else shape[1:].numel() ** -0.5
    return torch.randn(shape, generator=generator) * deviation


def model_inputs(batch: Batch, preprocessing: Preprocessing, dtype: torch.dtype = torch.float32) -> Batch:
    """From pixels on the 0-1 scale."""
    ready = dict(batch)
    for name in ("images", "crops"):
        if name in batch:
            statistics = torch.tensor([preprocessing.mean, preprocessing.std])
            mean, std = statistics.to(batch[name].device, non_blocking=True)
            ready[name] = (batch[name] - mean) / std
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in ready.items()
    }
