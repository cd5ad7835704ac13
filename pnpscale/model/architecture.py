"""The description of a model: fixed outer widths, and the groups that each layer has now."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

MAX_TOKEN_GRID = 7  # the tokenizer halves the image until its side is at most this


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
class Architecture:
    task: str
    size: int
    channels: int
    stem_width: int
    token_width: int
    depth: int  # the most GMLP-attention blocks that the model can have
    groups: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # ids, in tensor order

    @cached_property
    def sides(self) -> list[int]:
        """The side of the feature map after each tokenizer stage."""
        sides = [-(-self.size // 2)]
        while sides[-1] > MAX_TOKEN_GRID:
            sides.append(-(-sides[-1] // 2))
        return sides

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """Every layer that the model can have, in the order in which it runs."""
        widths = [min(self.stem_width * 2**stage, self.token_width) for stage in range(len(self.sides))]
        token, tokens = self.token_width, self.sides[-1] ** 2
        layers = {}
        for stage, (before, width, side) in enumerate(
            zip([self.channels, *widths], widths, self.sides, strict=False)
        ):
            down = Layer("tokenizer", before, width, width // 2, side**2, kernel=3, stride=2)
            layers[f"down{stage}"] = down
            layers[f"refine{stage}"] = dataclasses.replace(
                down, inputs=width, stride=1, residual=True, follows=f"down{stage}"
            )
        layers["projection"] = Layer("projection", widths[-1], token, token // 2, tokens)
        for block in range(self.depth):
            for kind, group_size in (("gmlp", token // 2), ("attention", min(token // 4, 64))):
                follows = f"{kind}{block - 1}" if block else "projection"
                layers[f"{kind}{block}"] = Layer(
                    kind, token, token, group_size, tokens, residual=True, follows=follows
                )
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
    def flops(self) -> int:
        """Forward cost of the groups on one sample."""
        return sum(self.count(name) * layer.group_flops for name, layer in self.layers.items())

    @property
    def training_flops(self) -> int:
        """Forward and backward cost of one sample, as FlopCounterMode counts it."""
        stem = self.layers["down0"]
        image_gradient = (
            2 * stem.positions * stem.kernel**2 * stem.inputs * stem.group_size * self.count("down0")
        )
        return 3 * self.flops - image_gradient

    @property
    def parameters(self) -> int:
        ungated = self.sides[-1] ** 2 * self.token_width + 1
        return ungated + sum(self.count(name) * layer.group_parameters for name, layer in self.layers.items())

    def with_groups(self, groups: dict[str, list[int]]) -> "Architecture":
        return dataclasses.replace(
            self, groups={name: groups[name] for name in self.layers if groups.get(name)}
        )
