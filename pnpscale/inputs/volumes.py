"""Volumes as an input. To segment them, the model's shape is that of a patch."""

import dataclasses
import math
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.config.train import AugmentConfig, TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.data.reader import Arrays, stored_array
from pnpscale.decode.files import SourceFile, list_files
from pnpscale.decode.labels import Label
from pnpscale.decode.volume_files import gathered
from pnpscale.decode.volumes import RANGE, Geometry, read_volume
from pnpscale.inputs.base import Case, Change
from pnpscale.inputs.cases import PATHS, images_among
from pnpscale.inputs.image_traits import fixed_traits, learned_traits
from pnpscale.inputs.images import Images, ImageTokenizer
from pnpscale.system.errors import UserError

PATCH_SIDE, BATCH_VOXELS = 96, 360_000


class Volumes(Images):
    other_traits, most_traits = "the scans' look", 128

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        assert preprocessing.volume
        self._plan, self.layout = preprocessing.volume, [("images", "f2", self._shape)]
        self.any_shape = bool(self._plan.spacing)

    def tokenizer(self, config: TrainConfig, backbone: str | None) -> "VolumeTokenizer":
        if config.model.backbone not in (None, "none"):
            raise UserError("model.backbone is for 2-D images. Volumes learn their own tokenizer.")
        patch = [min(-(-side // 8) * 8, config.data.crop or PATCH_SIDE) for side in self._own.shape]
        return VolumeTokenizer(patch if self.any_shape else self._own.shape, self._own.channels)

    def for_model(self, own: Preprocessing, origin: Preprocessing | None, tokenizer: Any) -> Preprocessing:
        return dataclasses.replace(super().for_model(own, origin, tokenizer), shape=tokenizer.shape)

    def check_fit(self, dataset: Dataset, splits: list[str]) -> None:
        packed, plan = dataset.preprocessing, self._plan
        if packed.volume != plan or not (self.any_shape or packed.shape == self._own.shape):
            ends = (f"{own[0]},{own[1]}" if own else "each" for own in plan.windows)
            grid = f"spacing={plan.spacing}" if self.any_shape else f"size={self._own.shape}"
            keys = f"{grid.replace(' ', '')} intensity=[{','.join(ends)}]"
            raise UserError(f"{dataset.root} does not fit the model. Pack its volumes with {keys}.")

    def decode(self, content: memoryview, dataset: Dataset) -> Arrays:
        return {"images": stored_array(content, self._shape, np.float16)}

    def cases(self, given: Any, decimal: str | None) -> Iterator[Case]:
        single = isinstance(given, PATHS) or (
            isinstance(given, np.ndarray) and given.ndim == 3 + (self._own.channels > 1)
        )
        for position, item in enumerate([given] if single else given):
            if isinstance(item, PATHS):
                files = self.among(list_files(str(item)), str(item))[0]
                yield from (
                    Case(file.name, file, full_name=posixpath.join(str(item), file.name)) for file in files
                )
            else:
                yield (
                    Case(item.name, item)
                    if isinstance(item, SourceFile)
                    else Case(str(position), np.asarray(item))
                )

    def among(self, files: list[SourceFile], source: str) -> tuple[Any, list[SourceFile]]:
        images, others = images_among(files, source)
        return gathered(images, True, posixpath.basename(source.rstrip("/")).strip(".") or "series"), others

    def load(self, case: Case) -> Arrays:
        assert case.image is not None
        volume = read_volume(case.image)
        voxels, shape = self._plan.voxels(volume, self._own.shape), volume.values.shape[:3]
        return {"images": voxels, "shape": np.array(shape), "affine": volume.geometry.affine}

    def as_given(self, fields: dict[str, Any], affine: np.ndarray | None) -> dict[str, Any]:
        assert affine is not None
        own = fields | ({"mask": fields["mask"] // 255} if fields else {})
        return {name: Geometry(affine, ()).as_in_file(array) for name, array in own.items()} | {
            "affine": affine
        }

    def augmented(
        self, batch: Batch, draws: Draws, config: AugmentConfig, tokenizer: Any, cases: int
    ) -> Batch:
        numbers, images = draws(12), batch["images"].float().movedim(-1, 1)
        grid = _grid(numbers[:, :10], config, images.shape)
        moved = functional.grid_sample(images, grid, align_corners=False).movedim(1, -1)
        contrast, brightness = numbers[:, 10:].T.reshape(2, -1, 1, 1, 1, 1)
        own = {"images": moved * (1 + config.intensity / 2) ** contrast + config.intensity / 2 * brightness}
        if (masks := batch.get("masks")) is not None:  # what comes from outside is 0, and so becomes IGNORE
            below = masks.view(len(masks), -1, *images.shape[2:]).float() - Label.IGNORE
            own["labels"] = (
                (functional.grid_sample(below, grid, "nearest", align_corners=False) + Label.IGNORE)
                .to(masks)
                .view_as(masks)
            )
        return batch | own

    def scaled(self, batch: Batch) -> Batch:
        return batch | {"images": batch["images"].float()}

    def normalised(self, batch: Batch) -> Batch:
        return batch

    def changes(self) -> dict[str, Change]:
        return {}

    def excerpt(self, case: Batch) -> Batch:
        """The slice with most of the evidence or of P, or else the middle one."""
        slices = torch.arange(len(case["images"]), device=case["images"].device)
        weights = case["map"].abs() if "map" in case else case["labels"] == Label.P
        found = weights.sum((1, 2)) if weights.ndim == 3 else 0
        at = (found - (slices - len(slices) / 2).abs() / len(slices) ** 2).argmax()
        own = {name: tensor[at].clone() if tensor.ndim > 2 else tensor for name, tensor in case.items()}
        return own | {"images": (own["images"][..., :1] / (2 * RANGE) + 0.5).clamp(0, 1)}


def _grid(numbers: Tensor, config: AugmentConfig, shape: torch.Size) -> Tensor:
    """Turns and zooms by half of what an image gets, since they add up over three axes."""
    turn, zoom, shift, flip = numbers.split(3, 1)
    identity, sides = torch.eye(3, device=numbers.device), numbers.new_tensor(shape[:1:-1])
    skew = torch.linalg.cross(identity[None], turn[:, None] * math.radians(config.rotation) / 2)
    zoom = (1 + config.zoom / 2) ** zoom * (
        torch.where(identity[0] > 0, flip.sign(), 1) if config.flip else 1
    )
    matrix = skew.matrix_exp() * zoom[:, None] * sides / sides[:, None]
    return functional.affine_grid(torch.cat([matrix, config.shift * shift[..., None]], 2), list(shape), False)


@dataclass(frozen=True)
class VolumeTokenizer(ImageTokenizer):
    def traits(self, batch: Batch, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        learned = learned_traits(batch["images"].flatten(1, 2), [each.flatten(1, 2) for each in maps])
        return [learned], [fixed_traits(batch["images"].float().mean((1, 4))[:, None])], []

    def recipe(self, usual: tuple[float, int], frozen: bool) -> tuple[float, int]:
        return usual[0], max(usual[1], 700)

    def batch_size(self, usual: int) -> int:
        return min(max(BATCH_VOXELS // math.prod(self.shape), 2), usual)
