"""One answer per pixel."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.band import Band, cases_needed
from pnpscale.band.metrics import Estimate, Tally, proportion
from pnpscale.config.band import EPSILON, LIMITS, BandConfig
from pnpscale.config.train import TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset
from pnpscale.data.patches import PatchReader
from pnpscale.data.reader import Arrays, Decoder, SplitReader, stored_array
from pnpscale.data.subset import Subset
from pnpscale.decode.labels import Label
from pnpscale.decode.masks import MaskEncoding, decompressed, resized
from pnpscale.inputs.combined import Inputs
from pnpscale.inputs.images import ImageTokenizer
from pnpscale.model.architecture import Architecture, Layer, Parts, Shape
from pnpscale.model.operator import Operator
from pnpscale.objectives.supervised import mask_losses
from pnpscale.system.errors import UserError
from pnpscale.tasks.base import Answering, View
from pnpscale.tasks.pixel_scores import score_pixels, sum_pixels
from pnpscale.tasks.scorers import Scorer, TiledScorer
from pnpscale.tasks.scores import Judged, Scores, Sums

MOST_UNDECIDED_PIXELS = 0.1  # under the default ε
UNDECIDED_PIXEL = 128  # not-P is 0, and P is 255


class Masks(Decoder):
    member = "mask"

    def __init__(self, shape: Shape, questions: int) -> None:
        self._shape = (questions, *shape) if questions > 1 else tuple(shape)
        self.layout = [("masks", "u1", self._shape)]

    def decode(self, content: memoryview, dataset: Dataset) -> Arrays:
        if dataset.foreign:
            return {"masks": resized(self.whole(content, dataset), self._shape)}
        return {"masks": stored_array(content, self._shape)}

    def whole(self, content: memoryview, dataset: Dataset) -> np.ndarray:
        if dataset.foreign:
            return MaskEncoding(**dataset.mask_encoding or {}).load([bytes(content)])
        return stored_array(content, self._shape).copy()

    def trimmed(self, batch: Arrays) -> Arrays:
        return {name: array for name, array in batch.items() if name != "masks"} | {"labels": batch["masks"]}


@dataclass(frozen=True)
class Segment(Answering):
    name: str = "segment"

    activity, error_name, changed_cases, losses = "Training to segment", "1 − Dice", 48, mask_losses
    measure, batch_size, pixels, scoring_bytes = "dice", 16, True, 2**19
    recipes: ClassVar = {"muon": (1.5e-2, 400), "adamw": (1e-3, 800)}  # a mask teaches more than a label
    folders: ClassVar = {"masks": "mask", "bands": "band_mask"}

    def layers(self, model: Architecture) -> dict[str, Layer]:
        layers, widths = {}, [width for _, width in model.maps]
        for stage, (grid, width) in reversed(list(enumerate(model.maps))):
            inputs = model.token_width if stage == len(widths) - 1 else width
            layers[f"up{stage}"] = Layer(
                "decoder",
                inputs,
                widths[max(stage - 1, 0)],
                -(-width // 4),
                math.prod(grid),
                kernel=3,
                axes=len(grid),
            )
        # Each position at half resolution gives the logits of its 2×2 pixels, or 2×2×2 voxels.
        finest = model.maps[0][0]
        outputs = 2 ** len(finest) * self.questions
        return layers | {"head": Layer("head", widths[0], outputs, widths[0] // 2, math.prod(finest))}

    def __call__(self, model: Parts, tokens: Tensor, pooled: Tensor, maps: list[Tensor]) -> Tensor:
        x = model.through(tokens.unflatten(1, maps[-1].shape[1:-1]), f"up{len(maps) - 1}")
        for stage in reversed(range(len(maps) - 1)):
            enlarged = functional.interpolate(x.movedim(-1, 1), maps[stage].shape[1:-1], mode="nearest")
            x = model.through(enlarged.movedim(1, -1) + maps[stage], f"up{stage}")
        logits, shape = _spread(model.through(x, "head")), _shape(model.architecture)
        if logits.shape[-1] < shape[-1]:  # a backbone's finest map may be coarser than half the image
            logits = functional.interpolate(logits, shape, mode="bilinear")
        return logits[:, :, *map(slice, shape)] + model.get_parameter("bias").view(-1, *[1] * len(shape))

    def coverage(self, model: Architecture, members: Tensor, positions: int) -> Tensor:
        grid = next(grid for grid, _ in model.maps if math.prod(grid) == positions)
        return functional.interpolate(members.float()[:, None], grid, mode="area").flatten(1)[..., None]

    def reader(self, dataset: Dataset, split: str, inputs: Inputs) -> SplitReader:
        if not dataset.has_masks:
            raise UserError(f"{dataset.root} has no masks. Pack it with task=segment.")
        own = inputs.preprocessing
        decoders = [*inputs, Masks(own.shape, len(dataset.questions))]
        return (
            PatchReader(dataset, split, decoders, own.shape)
            if own.volume
            else SplitReader(dataset, split, decoders)
        )

    def check(self, config: TrainConfig, dataset: Dataset) -> None:
        self.reader(dataset, "val", Inputs(dataset.preprocessing))
        super().check(config, dataset)
        if dataset.preprocessing.volume and config.data.shuffle_labels:
            raise UserError("Volumes differ in shape, so their masks cannot be shuffled.")
        if (config.data.crop or 0) > (
            side := min(dataset.preprocessing.shape)
        ) and not dataset.preprocessing.volume:
            raise UserError(f"data.crop must be at most the packed size, {side}.")
        if config.loss.regions:
            raise UserError("loss.regions is for classification.")

    def class_shares(self, shown: list[int]) -> list[float]:
        """Every mask is taken to hold not-P."""
        return [1, shown[Label.P] / sum(shown)]

    def training_batch(self, view: View, model: Architecture, batch: Batch, draws: Draws) -> Batch:
        moved = view(batch | {"masks": batch["labels"]}, draws, model.tokenizers)
        return {name: moved[name] for name in moved if name != "masks"}

    def scorer(self, model: Operator, inputs: Inputs) -> Scorer:
        tile, own = _shape(model.architecture), inputs.preprocessing
        return TiledScorer(model, inputs, tile) if own.volume or tile != own.shape else Scorer(model, inputs)

    def sum_up(self, sums: Sums, logits: Tensor, labels: Tensor, final: bool) -> None:
        sum_pixels(sums, logits, labels, final)

    def scores(self, sums: Sums, labels: np.ndarray, groups: np.ndarray, final: bool, joint: bool) -> Scores:
        return score_pixels(sums, groups, final, joint)

    def as_written(
        self, logits: Tensor, labels: Tensor, reader: Subset | SplitReader, samples: np.ndarray, question: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """One at a time, at their files' size as far as the pack has that."""
        has_whole = "truth" in (reader.index.dtype.names or ())
        masks = Masks(reader.dataset.preprocessing.shape, 1)
        for at, (content,) in enumerate(reader.members(samples, "truth" if has_whole else "mask")):
            truth = decompressed(bytes(content)) if has_whole else masks.whole(content, reader.dataset)
            truth = truth[question] if self.questions > 1 else truth
            yield (
                slice(at, at + 1),
                _at_size(logits[at], truth.shape)[None],
                torch.from_numpy(truth).to(logits.device)[None],
            )

    def limits(
        self, config: BandConfig, prices: dict[str, list[float]], calibration_units: int
    ) -> BandConfig:
        """The tightest that leaves a usable mask, and that so many units can certify. Or else the loosest."""
        usable = (
            epsilon
            for epsilon, undecided in zip(prices["epsilon"], prices["undecided"], strict=True)
            if epsilon >= EPSILON
            and undecided <= MOST_UNDECIDED_PIXELS
            and cases_needed(epsilon, config.delta) <= calibration_units
        )
        return dataclasses.replace(config, epsilon=config.epsilon or next(usable, LIMITS[-1]))

    def headline(self, probabilities: np.ndarray, tally: Tally) -> dict[str, Estimate | None]:
        return {self.measure: proportion(tally.dice, np.ones(len(probabilities)), tally.groups)}

    def influence(self, probabilities: np.ndarray, tally: Tally) -> tuple[float, np.ndarray]:
        return float(tally.dice.mean()), (tally.dice - tally.dice.mean()) / len(probabilities)

    def errors(self, judged: Judged) -> np.ndarray:
        return 1 - judged.tally.dice

    def columns(self, judged: Judged) -> dict[str, list[float]]:
        return {"dice": judged.tally.dice.tolist()}

    def worst(self, judged: Judged, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"errors": self.errors(judged), "undecided": judged.tally.zones[:, :, 1].sum(1)}

    def example(self, judged: Judged, number: int, case: Arrays) -> tuple[str, Arrays]:
        decisions = np.where(
            judged.unfamiliar[number], 1, judged.band.choose(case["probabilities"], (0, 1, 2))
        )
        return f"Dice {judged.tally.dice[number]:.2f}", {
            "truth": case["labels"] == Label.P,
            "decisions": decisions,
        }

    def answer(
        self, logits: np.ndarray, shape: tuple[int, ...], band: Band, device: torch.device
    ) -> tuple[float, dict[str, Any]]:
        sized = _at_size(torch.tensor(logits).to(device), tuple(shape))
        below, above = band.sides(sized)
        masks = {
            "mask": (sized >= 0).byte() * 255,
            "band_mask": ((~below).byte() * UNDECIDED_PIXEL).masked_fill_(above, 255),
            "probabilities": sized.sigmoid(),
        }
        return sized.max().item(), {name: mask.cpu().numpy() for name, mask in masks.items()}


def _shape(model: Architecture) -> Shape:
    return cast(ImageTokenizer, model.tokenizers["images"]).shape


def _spread(x: Tensor) -> Tensor:
    """`pixel_shuffle` for any number of axes, from channels last to questions second."""
    axes = x.ndim - 2
    order = [place for axis in range(1, axes + 1) for place in (axis, axes + 1 + axis)]
    blocks = x.unflatten(-1, (-1, *[2] * axes)).permute(0, axes + 1, *order)
    return blocks.reshape(*blocks.shape[:2], *(2 * side for side in x.shape[1:-1]))


def _at_size(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    if len(shape) == 3:
        return (
            logits
            if logits.shape == shape
            else functional.interpolate(logits[None, None], shape, mode="trilinear")[0, 0]
        )
    return functional.interpolate(logits[None, None], shape, mode="bilinear", antialias=True)[0, 0]
