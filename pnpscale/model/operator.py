"""f = h ∘ POOL ∘ (ATT ∘ GMLP)^K ∘ T, with a decoder in place of POOL for segmentation."""

import zlib

import torch
from torch import Tensor, nn
from torch.nn import functional

from pnpscale.data.dataset import Preprocessing
from pnpscale.model.architecture import Architecture
from pnpscale.model.units import GatedUnit, unit_type


class Operator(nn.Module):
    """Normalised images (samples × height × width × channels) to a logit per image or per pixel."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.units: dict[str, GatedUnit] = {}
        for name, ids in architecture.groups.items():
            layer = architecture.layers[name]
            self.units[name] = unit_type(layer)(layer, len(ids))
            self.add_module(name, self.units[name])
        self.position = nn.Parameter(torch.empty(architecture.sides[-1] ** 2, architecture.token_width))
        self.bias = nn.Parameter(torch.empty(1))

    def forward(self, images: Tensor, with_traits: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        x, skips = images, []
        for stage in range(len(self.architecture.sides)):
            x = self._through(x, f"down{stage}", f"refine{stage}")
            skips.append(x)
        tokens = self._through(x.flatten(1, 2), "projection") + self.position
        for block in range(self.architecture.depth):
            tokens = self._through(tokens, f"gmlp{block}", f"attention{block}")
        if self.architecture.task == "classify":
            logits = self._through(tokens.mean(1), "head")[:, 0] + self.bias
        else:
            logits = self._decode(tokens.unflatten(1, x.shape[1:3]), skips) + self.bias
        return (logits, _traits(images, skips)) if with_traits else logits

    def _decode(self, x: Tensor, skips: list[Tensor]) -> Tensor:
        x = self._through(x, f"up{len(skips) - 1}")
        for stage in reversed(range(len(skips) - 1)):
            enlarged = functional.interpolate(x.permute(0, 3, 1, 2), skips[stage].shape[1:3], mode="nearest")
            x = self._through(enlarged.permute(0, 2, 3, 1) + skips[stage], f"up{stage}")
        logits = functional.pixel_shuffle(self._through(x, "head").permute(0, 3, 1, 2), 2)
        return logits[:, 0, : self.architecture.size, : self.architecture.size]

    def _through(self, x: Tensor, *layers: str) -> Tensor:
        for name in layers:
            if name in self.units:
                x = self.units[name](x)
        return x


def _traits(images: Tensor, features: list[Tensor]) -> Tensor:
    """Each tokenizer feature's mean, and the brightness, contrast and detail that its norms hide."""
    brightness = images.mean((1, 2), keepdim=True)
    changes = images - brightness, images[:, 1:] - images[:, :-1]
    sizes = [(change.abs().mean((1, 2)) + 1e-4).log() for change in changes]
    return torch.cat([brightness.flatten(1), *sizes, *(feature.mean((1, 2)) for feature in features)], 1)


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
    deviation = 0.02 if role == "position" else shape[1:].numel() ** -0.5
    return torch.randn(shape, generator=generator) * deviation


def normalise(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Pixels on the 0-1 scale to the model's input."""
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std]).to(images.device, non_blocking=True)
    return (images - mean) / std
