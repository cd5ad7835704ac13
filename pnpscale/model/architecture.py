"""The description of a model: fixed outer widths, and the groups that each layer has now."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

MAX_TOKEN_GRID = 7  # the tokenizer halves the image until its side is at most this
EMBEDDING = 64  # the width of what a self-supervised objective sees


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

    @property
    def group_weights(self) -> int:
        """The entries of one group's two matrices."""
        expanded = 3 if self.kind == "attention" else max(self.kernel, 1) ** 2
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
    sides: list[int]  # of its feature maps, from the finest
    widths: list[int]
    mean: list[float]  # of the pixels that it was trained on
    std: list[float]
    parameters: int
    flops: int


@dataclass(frozen=True)
class RowShape:
    """A table row is a token per field, followed by a token per subword of its text."""

    symbols: int
    fields: int
    words: int  # at most
    usual_words: int  # what costs are counted for


@dataclass(frozen=True)
class Architecture:
    task: str  # classify, segment or pretrain
    size: int
    channels: int  # 0 without images
    stem_width: int
    token_width: int
    depth: int  # the most GMLP-attention blocks that the model can have
    groups: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # ids, in tensor order
    backbone: Backbone | None = None
    rows: RowShape | None = None
    prototypes: int = 0  # DINO's classes. With them comes a teacher.
    frozen: list[str] = dataclasses.field(default_factory=list)  # parts that neither learn nor evolve

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Architecture":
        nested = {"backbone": Backbone, "rows": RowShape}
        return cls(**saved | {key: kind(**saved[key]) for key, kind in nested.items() if saved.get(key)})

    @cached_property
    def sides(self) -> list[int]:
        """The side of the feature map after each tokenizer stage."""
        if self.backbone or not self.channels:
            return self.backbone.sides if self.backbone else []
        sides = [-(-self.size // 2)]
        while sides[-1] > MAX_TOKEN_GRID:
            sides.append(-(-sides[-1] // 2))
        return sides

    @cached_property
    def widths(self) -> list[int]:
        own = [min(self.stem_width * 2**stage, self.token_width) for stage in range(len(self.sides))]
        return self.backbone.widths if self.backbone else own

    @property
    def image_tokens(self) -> int:
        return self.sides[-1] ** 2 if self.channels else 0

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """Every layer that the model can have, in the order in which it runs."""
        widths, token, layers = self.widths, self.token_width, {}
        for stage, (before, width, side) in enumerate(
            zip([self.channels, *widths], widths, [] if self.backbone else self.sides, strict=False)
        ):
            down = Layer("tokenizer", before, width, width // 2, side**2, kernel=3, stride=2)
            layers[f"down{stage}"] = down
            layers[f"refine{stage}"] = dataclasses.replace(
                down, inputs=width, stride=1, residual=True, follows=f"down{stage}"
            )
        row_tokens = self.rows.fields + self.rows.usual_words if self.rows else 0
        if self.channels:
            layers["projection"] = Layer("projection", widths[-1], token, token // 2, self.image_tokens)
        if self.rows:
            layers["row_projection"] = Layer("projection", token, token, token // 2, row_tokens)
        tokens, projection = self.image_tokens + row_tokens, list(layers)[-1]
        for block in range(self.depth):
            for kind, group_size in (("gmlp", token // 2), ("attention", min(token // 4, 64))):
                follows = f"{kind}{block - 1}" if block else projection
                layers[f"{kind}{block}"] = Layer(
                    kind, token, token, group_size, tokens, residual=True, follows=follows
                )
        if self.task == "pretrain":
            return layers | {"projector": Layer("head", token, EMBEDDING, token, 1)}
        if self.task == "classify":
            return layers | {"head": Layer("head", token, 1, token // 4, 1)}
        for stage in reversed(range(len(widths))):
            inputs = token if stage == len(widths) - 1 else widths[stage]
            outputs = widths[max(stage - 1, 0)]
            layers[f"up{stage}"] = Layer(
                "decoder", inputs, outputs, -(-widths[stage] // 4), self.sides[stage] ** 2, kernel=3
            )
        # Each position at half resolution gives the logits of its 2×2 pixels.
        return layers | {"head": Layer("head", widths[0], 4, widths[0] // 2, self.sides[0] ** 2)}

    def count(self, layer: str) -> int:
        return len(self.groups.get(layer, ()))

    @property
    def ungated(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that belong to no layer."""
        rows, token = self.rows, self.token_width
        shapes = {
            "position": (self.image_tokens, token),
            "symbols": (rows.symbols if rows else 0, token),
            "slots": (rows.fields + rows.words if rows else 0, token),
            "prototypes": (self.prototypes, EMBEDDING),
            "bias": (int(self.task != "pretrain"),),
        }
        return {name: shape for name, shape in shapes.items() if shape[0]}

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
            flops -= 2 * stem.positions * stem.kernel**2 * stem.inputs * stem.group_size * self.count("down0")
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
