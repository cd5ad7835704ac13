"""A pretrained vision transformer, frozen, as gated units. A group is a head, or a hidden unit."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pnpscale.model.architecture import Layer, Shape
from pnpscale.model.backbones import loaded, settings_of
from pnpscale.model.units import AttentionUnit, GatedUnit
from pnpscale.system.errors import UserError

DEPTHS = 4  # at which tokens are taken
POOLS = 3  # for one answer per image: the class token, and the mean and the maximum of the others
UNSCALED = torch.tensor([[0.0], [1.0]])


@dataclass(frozen=True)
class EncoderPlan:
    name: str
    shape: Shape  # that images are resized to
    patch: int
    width: int
    heads: int
    hidden: int
    blocks: int
    dense: bool  # a token per patch, and otherwise one for the image
    regions: int = 0  # along each side, whose means are taken too
    groups: list[int] = field(default_factory=list)  # that each unit has left, if it has been cut

    @property
    def grid(self) -> Shape:
        return [side // self.patch for side in self.shape]

    @property
    def counts(self) -> list[int]:
        """The groups of each unit: a block's heads, and then its hidden units."""
        return self.groups or [self.heads, self.hidden] * self.blocks

    @property
    def taps(self) -> list[int]:
        """The blocks whose tokens are taken. A cut moves them, and keeps their number."""
        count = min(DEPTHS, self.blocks)
        return [-(-len(self.counts) // 2 * (at + 1) // count) - 1 for at in range(count)]

    @property
    def token_width(self) -> int:
        return self.width * len(self.taps)

    @property
    def outputs(self) -> tuple[int, int]:
        """Tokens, and their width."""
        width = self.token_width
        return (math.prod(self.grid), width) if self.dense else (1, (POOLS + self.regions**2) * width)

    @property
    def layers(self) -> list[Layer]:
        width, tokens = self.width, math.prod(self.grid) + 1
        attention = Layer("attention", width, width, width // self.heads, tokens, residual=True)
        return [attention, Layer("gmlp", width, width, 1, tokens, residual=True)] * (len(self.counts) // 2)

    @property
    def embedding_flops(self) -> int:
        return 2 * math.prod(self.shape) * 3 * self.width

    @property
    def flops(self) -> int:
        units = zip(self.layers, self.counts, strict=True)
        return self.embedding_flops + sum(layer.group_flops * groups for layer, groups in units)


class _Attention(AttentionUnit):
    epsilon, fused = 1e-6, True


class _Mlp(GatedUnit):
    epsilon = 1e-6

    def activate(self, expanded: Tensor) -> Tensor:
        return functional.gelu(expanded)


def averaging(length: int, count: int, device: torch.device) -> Tensor:
    """The matrix that takes the means of so many stretches. Unlike adaptive pooling, it exports to ONNX."""
    cells, places = (torch.arange(each, device=device) for each in (count, length))
    inside = ((places + 1) * count > cells[:, None] * length) & (
        places * count < (cells[:, None] + 1) * length
    )
    return inside.float() / inside.sum(1, keepdim=True)


def unit_of(layer: Layer, groups: int) -> GatedUnit:
    return (_Attention if layer.kind == "attention" else _Mlp)(layer, groups)


class Encoder(nn.Module):
    embedding: Tensor
    position: Tensor  # with the class token, and the embedding's bias
    pixels: Tensor  # their mean and deviation
    shifts: Tensor  # what each unit adds besides its groups
    statistics: Tensor  # the mean and deviation of each output

    def __init__(self, plan: EncoderPlan, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        counts = [len(weights[f"units.{at}.gate"]) for at in range(len(weights["shifts"]))]
        self.plan = replace(plan, groups=counts)
        with torch.device("meta"):
            self.units = nn.ModuleList(map(unit_of, self.plan.layers, counts))
        for name in weights.keys() - self.state_dict().keys():
            self.register_buffer(name, weights[name])
        self.load_state_dict(weights, assign=True)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """From the 0-1 scale, to standardised fp32 features as cases × tokens × width."""
        return self.features(self.after_each_unit(self.embedded(images)))

    def embedded(self, images: Tensor) -> Tensor:
        plan, x = self.plan, images.permute(0, 3, 1, 2)
        if list(x.shape[2:]) != plan.shape:
            x = functional.interpolate(
                x, plan.shape, mode="bicubic" if x.shape[2] < 1.5 * plan.shape[0] else "area"
            )
        x = ((x - self.pixels[0, :, None, None]) / self.pixels[1, :, None, None]).to(self.embedding.dtype)
        patches = functional.conv2d(x, self.embedding, stride=plan.patch).flatten(2).mT
        return functional.pad(patches, (0, 0, 1, 0)) + self.position

    def after_each_unit(self, x: Tensor) -> Iterator[Tensor]:
        for at, unit in enumerate(self.units):
            yield (x := (unit(x) if self.plan.groups[at] else x) + self.shifts[at])

    def features(self, tokens: Iterable[Tensor]) -> Tensor:
        """From the tokens after each unit."""
        plan, last_units = self.plan, [2 * block + 1 for block in self.plan.taps]
        taken = [
            functional.layer_norm(x.float(), x.shape[-1:])
            for at, x in enumerate(tokens)
            for _ in range(last_units.count(at))
        ]
        first, others = torch.cat(taken, 2).split([1, math.prod(plan.grid)], 1)
        features = others
        if not plan.dense:
            rows, columns = (averaging(side, plan.regions, others.device) for side in plan.grid)
            regions = (rows[:, None, :, None] * columns[:, None]).flatten(2).flatten(0, 1)
            pools = [others.mean(1, True), first, others.amax(1, True), regions @ others]
            features = torch.cat(pools, 1).flatten(1)[:, None]
        return (features - self.statistics[0].float()) / self.statistics[1].float()


def statistics_of(features: Tensor) -> Tensor:
    """Images of one kind share most of their features' length, which would drown the rest."""
    return rounded(torch.stack([features.mean((0, 1)), features.std((0, 1), correction=0) + 0.02]))


def rounded(tensor: Tensor) -> Tensor:
    """Once and for all, so that bf16 differs from fp32 only by noise without a direction."""
    return tensor.bfloat16().float().contiguous()


def plan_for(name: str, shape: Shape, tokens: int, dense: bool, regions: int = 0) -> EncoderPlan:
    """For about so many tokens, in the proportions of `shape`."""
    patch, width, heads, hidden, blocks = _sizes(name)
    own = [patch * max(round(side * (tokens / math.prod(shape)) ** 0.5), 1) for side in shape]
    return EncoderPlan(name, own, patch, width, heads, hidden, blocks, dense, regions)


@cache
def _sizes(name: str) -> tuple[int, int, int, int, int]:
    """The patch, width, heads, hidden units and blocks."""
    import timm  # slow to import

    settings_of(name)
    with torch.device("meta"):
        network: Any = timm.create_model(name)
    plain = (
        type(network) is timm.models.VisionTransformer
        and network.num_prefix_tokens == 1
        and not network.no_embed_class
    )
    if not (
        plain
        and type(network.blocks[0].mlp.act).__name__ == "GELU"
        and isinstance(network.norm_pre, nn.Identity)
    ):
        raise UserError(f"{name} is no plain vision transformer. Use model.backbone={name} freeze=true.")
    patch, block = network.patch_embed.patch_size[0], network.blocks[0]
    return patch, network.embed_dim, block.attn.num_heads, block.mlp.fc1.out_features, len(network.blocks)


@torch.no_grad()
def converted(plan: EncoderPlan, file: str | None) -> dict[str, Tensor]:
    """timm's weights, with each norm folded into what follows it and each layer scale into what precedes."""
    import timm

    network: Any = loaded(plan.name, file, partial(timm.create_model, plan.name, img_size=tuple(plan.shape)))
    units, shifts, embedding = [], [], network.patch_embed.proj
    for block in network.blocks:
        for norm, first, last, scale in (
            (block.norm1, block.attn.qkv, block.attn.proj, block.ls1),
            (block.norm2, block.mlp.fc1, block.mlp.fc2, block.ls2),
        ):
            weight, bias, shift, groups = first.weight * norm.weight, first(norm.bias), last.bias, plan.hidden
            if first is block.attn.qkv:  # softmax ignores the keys' bias, and passes on that of the values
                weight = weight.view(3, plan.heads, -1, plan.width).transpose(0, 1).flatten(0, 2)
                bias, shift, groups = bias.chunk(3)[0], last(bias.chunk(3)[2]), plan.heads
            units.append(
                {"weight": weight, "bias": bias, "gate": torch.ones(groups), "output": scale(last.weight.T).T}
            )
            shifts.append(scale(shift))
    added = torch.cat([network.cls_token[0], embedding.bias.expand(math.prod(plan.grid), -1)])
    weights = {f"units.{at}.{key}": value for at, unit in enumerate(units) for key, value in unit.items()} | {
        "embedding": embedding.weight,
        "position": network.pos_embed[0] + added,
        "pixels": torch.tensor([settings_of(plan.name).mean, settings_of(plan.name).std]),
        "shifts": torch.stack(shifts),
    }
    return {name: rounded(tensor) for name, tensor in weights.items()}
