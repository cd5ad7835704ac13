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
from pnpscale.band.metrics import Estimate, proportion
from pnpscale.config.band import EPSILON, LIMITS, BandConfig
from pnpscale.config.train import TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset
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
from pnpscale.tasks.pixel_scores import score_pixels
from pnpscale.tasks.scorers import Scorer, TiledScorer
from pnpscale.tasks.scores import Answers, Judged, Scores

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
    batch_size, pixels, scoring_bytes = 16, True, 2**19
    recipes: ClassVar = {"muon": (1.5e-2, 400), "adamw": (1e-3, 800)}  # a mask teaches more than a label
    folders: ClassVar = {"masks": "mask", "bands": "band_mask"}

    def layers(self, model: Architecture) -> dict[str, Layer]:
        layers, widths = {}, [width for _, width in model.maps]
        for stage, (grid, width) in reversed(list(enumerate(model.maps))):
            inputs = model.token_width if stage == len(widths) - 1 else width
            layers[f"up{stage}"] = Layer(
                "decoder", inputs, widths[max(stage - 1, 0)], -(-width // 4), math.prod(grid), kernel=3
            )
        # Each position at half resolution gives the logits of its 2×2 pixels.
        return layers | {
            "head": Layer("head", widths[0], 4 * self.questions, widths[0] // 2, math.prod(model.maps[0][0]))
        }

    def __call__(self, model: Parts, tokens: Tensor, pooled: Tensor, maps: list[Tensor]) -> Tensor:
        x, (height, width) = (
            model.through(tokens.unflatten(1, maps[-1].shape[1:3]), f"up{len(maps) - 1}"),
            _shape(model.architecture),
        )
        for stage in reversed(range(len(maps) - 1)):
            enlarged = functional.interpolate(x.permute(0, 3, 1, 2), maps[stage].shape[1:3], mode="nearest")
            x = model.through(enlarged.permute(0, 2, 3, 1) + maps[stage], f"up{stage}")
        logits = functional.pixel_shuffle(model.through(x, "head").permute(0, 3, 1, 2), 2)
        if logits.shape[-1] < width:  # a backbone's finest map may be coarser than half the image
            logits = functional.interpolate(logits, (height, width), mode="bilinear")
        return logits[..., :height, :width] + model.get_parameter("bias")[:, None, None]

    def coverage(self, model: Architecture, members: Tensor, positions: int) -> Tensor:
        rows, columns = next(grid for grid, _ in model.maps if math.prod(grid) == positions)
        return functional.adaptive_avg_pool2d(members.float(), (rows, columns)).flatten(1)[..., None]

    def reader(self, dataset: Dataset, split: str, inputs: Inputs) -> SplitReader:
        if not dataset.has_masks:
            raise UserError(f"{dataset.root} has no masks. Pack it with task=segment.")
        return SplitReader(
            dataset, split, [*inputs, Masks(inputs.preprocessing.shape, len(dataset.questions))]
        )

    def check(self, config: TrainConfig, dataset: Dataset) -> None:
        self.reader(dataset, "val", Inputs(dataset.preprocessing))
        super().check(config, dataset)
        if (config.data.crop or 0) > (side := min(dataset.preprocessing.shape)):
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
        tile = _shape(model.architecture)
        return (
            Scorer(model, inputs) if tile == inputs.preprocessing.shape else TiledScorer(model, inputs, tile)
        )

    def scores(
        self, outputs: Answers, labels: np.ndarray, groups: np.ndarray, final: bool, joint: bool
    ) -> Scores:
        return score_pixels(outputs, labels, groups, final, joint)

    def as_written(
        self, logits: Tensor, labels: Tensor, reader: Subset | SplitReader, samples: np.ndarray, question: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """One at a time, at their files' size as far as the pack has that."""
        has_whole, masks = (
            "truth" in (reader.index.dtype.names or ()),
            Masks(reader.dataset.preprocessing.shape, 1),
        )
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

    def headline(self, judged: Judged) -> dict[str, Estimate | None]:
        return {
            "dice": proportion(judged.tally.dice, np.ones(len(judged.probabilities)), judged.tally.groups)
        }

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
        sized = _at_size(torch.tensor(logits).to(device), shape)
        below, above = band.sides(sized)
        masks = {
            "mask": (sized >= 0).byte() * 255,
            "band_mask": ((~below).byte() * UNDECIDED_PIXEL).masked_fill_(above, 255),
            "probabilities": sized.sigmoid(),
        }
        return sized.max().item(), {name: mask.cpu().numpy() for name, mask in masks.items()}


def _shape(model: Architecture) -> Shape:
    return cast(ImageTokenizer, model.tokenizers["images"]).shape


def _at_size(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    return functional.interpolate(logits[None, None], shape, mode="bilinear", antialias=True)[0, 0]
