"""The description of a model: its tokenizers and head, fixed outer widths, and each layer's groups."""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import Tensor, nn

from pnpscale.data.batches import Batch

Shape = list[int]
Present = Tensor | None  # samples × positions, or × 1: False for padding and for a lacking image


@dataclass(frozen=True)
class Layer:
    """A place for groups between two widths that no edit changes."""

    kind: str
    inputs: int
    outputs: int
    group_size: int
    positions: int  # how many pixels or tokens it produces per sample
    kernel: int = 0  # 0 where it works on tokens one by one
    stride: int = 1
    residual: bool = False  # only a residual layer may have no groups
    follows: str = ""  # for a residual layer: the layer that must be present before this one is started
    axes: int = 2  # of a convolution

    @property
    def group_weights(self) -> int:
        """The entries of one group's two matrices."""
        expanded = 3 if self.kind == "attention" else max(self.kernel, 1) ** self.axes
        return self.group_size * (expanded * self.inputs + self.outputs)

    @property
    def group_parameters(self) -> int:
        return self.group_weights + self.group_size * (2 if self.kernel else 1) + 1

    @property
    def group_flops(self) -> int:
        """Forward cost of one group on one sample."""
        mixing = 2 * self.positions * self.group_size if self.kind == "attention" else 0
        return 2 * self.positions * (self.group_weights + mixing)


@dataclass(frozen=True)
class Backbone:
    """A timm network in place of the tokenizer's convolutions."""

    name: str
    grids: list[Shape]  # of its feature maps, from the finest
    widths: list[int]
    mean: list[float]  # of the pixels that it was trained on
    std: list[float]
    parameters: int
    flops: int


class Parts(Protocol):
    """What a tokenizer or a head may use of the running model."""

    architecture: "Architecture"

    def through(self, x: Tensor, *layers: str, present: Present = None) -> Tensor: ...

    def get_parameter(self, name: str) -> nn.Parameter: ...

    def get_submodule(self, name: str) -> nn.Module: ...


class Tokenizer(ABC):
    """The part of a model that turns one kind of input into tokens. It is stored as its dataclass fields."""

    backbone: Backbone | None = None

    @property
    @abstractmethod
    def tokens(self) -> int:
        """How many a case usually has."""

    @abstractmethod
    def layers(self, model: "Architecture") -> dict[str, Layer]: ...

    @abstractmethod
    def ungated(self, width: int) -> dict[str, tuple[int, ...]]: ...

    @abstractmethod
    def __call__(self, model: Parts, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """The tokens, and the feature maps that led to them."""

    @abstractmethod
    def present(self, batch: Batch) -> list[Tensor]:
        """For each of its modalities, which tokens each case has. Empty if none can be lacking."""

    @abstractmethod
    def traits(self, batch: Batch, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The numbers by which a case is compared with others: learned, fixed and ranged ones, or NaN."""

    def by_length(self, batch: Batch) -> list[tuple[Tensor, Batch]]:
        """Parts of a training batch that need less padding, with their rows. Empty if there are none."""
        return []

    @property
    def trait_counts(self) -> tuple[int, int]:
        """Of the fixed and the ranged ones."""
        return 0, 0

    def modules(self) -> dict[str, nn.Module]:
        return {}

    def pretrained(self, file: str | None) -> dict[str, Tensor]:
        return {}

    def maps(self, model: "Architecture") -> list[tuple[Shape, int]]:
        """The grid and width of each feature map, from the finest."""
        return []

    def input_bytes(self, stored: Shape | None = None) -> tuple[int, int]:
        """Of a case at the model's shape or a `stored` one: in a batch, and in the copies that are made."""
        return 0, 0

    def recipe(self, usual: tuple[float, int], frozen: bool) -> tuple[float, int]:
        """The default learning rate and length, given the task's `usual` ones."""
        return usual

    def batch_size(self, usual: int) -> int:
        return usual

    @property
    def learns_convolutions(self) -> bool:
        return False


class Head(ABC):
    """The part of a model that turns tokens into logits, as cases × questions × any further axes."""

    questions = 1
    scoring_bytes = 0  # that judging a case takes

    @abstractmethod
    def layers(self, model: "Architecture") -> dict[str, Layer]: ...

    @property
    @abstractmethod
    def ungated(self) -> dict[str, tuple[int, ...]]: ...

    @abstractmethod
    def __call__(self, model: Parts, tokens: Tensor, pooled: Tensor, maps: list[Tensor]) -> Tensor: ...

    @property
    def has_teacher(self) -> bool:
        return False

    def coverage(self, model: "Architecture", members: Tensor, positions: int) -> Tensor:
        """How much of each of a layer's positions is in a class, as cases × positions × 1."""
        return members.float()[:, None, None].expand(-1, positions, 1)


@dataclass(frozen=True)
class Architecture:
    task: Head
    tokenizers: dict[str, Tokenizer]  # by kind of input
    stem_width: int
    token_width: int
    depth: int  # the most GMLP-attention blocks that the model can have
    groups: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # ids, in tensor order
    frozen: list[str] = dataclasses.field(default_factory=list)  # parts that neither learn nor evolve

    @property
    def backbone(self) -> Backbone | None:
        return next((each.backbone for each in self.tokenizers.values() if each.backbone), None)

    @cached_property
    def maps(self) -> list[tuple[Shape, int]]:
        return [stage for each in self.tokenizers.values() for stage in each.maps(self)]

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """Every layer that the model can have, in the order in which it runs."""
        token, tokenizers = self.token_width, self.tokenizers.values()
        layers = {name: layer for each in tokenizers for name, layer in each.layers(self).items()}
        tokens, projection = sum(each.tokens for each in tokenizers), list(layers)[-1]
        for block in range(self.depth):
            for kind, group_size in (("gmlp", token // 2), ("attention", min(token // 4, 64))):
                follows = f"{kind}{block - 1}" if block else projection
                layers[f"{kind}{block}"] = Layer(
                    kind, token, token, group_size, tokens, residual=True, follows=follows
                )
        return layers | self.task.layers(self)

    @property
    def ungated(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that belong to no layer."""
        own = (each.ungated(self.token_width) for each in self.tokenizers.values())
        return {name: shape for shapes in (*own, self.task.ungated) for name, shape in shapes.items()}

    def count(self, layer: str) -> int:
        return len(self.groups.get(layer, ()))

    @property
    def _part_flops(self) -> dict[str, int]:
        own = {name: self.count(name) * layer.group_flops for name, layer in self.layers.items()}
        return own | ({"backbone": self.backbone.flops} if self.backbone else {})

    @property
    def flops(self) -> int:
        """Forward cost of one sample."""
        return sum(self._part_flops.values())

    @property
    def training_flops(self) -> int:
        """Forward and backward cost of one sample, as FlopCounterMode counts it."""
        flops = sum(cost * (1 if name in self.frozen else 3) for name, cost in self._part_flops.items())
        if (stem := self.layers.get("down0")) and "down0" not in self.frozen:  # images need no gradient
            flops -= (
                2
                * stem.positions
                * stem.kernel**stem.axes
                * stem.inputs
                * stem.group_size
                * self.count("down0")
            )
        return flops

    @property
    def parameters(self) -> int:
        gated = sum(self.count(name) * layer.group_parameters for name, layer in self.layers.items())
        return (
            gated
            + sum(map(math.prod, self.ungated.values()))
            + (self.backbone.parameters if self.backbone else 0)
        )

    def with_groups(self, groups: dict[str, list[int]]) -> "Architecture":
        return dataclasses.replace(
            self, groups={name: groups[name] for name in self.layers if groups.get(name)}
        )
