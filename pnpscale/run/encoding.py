"""A run's frozen encoder: its plan, its weights, and the cache of its work."""

import dataclasses
import hashlib
import math
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from upath import UPath

from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.data.reader import SplitReader
from pnpscale.decode.files import scratch_folder
from pnpscale.deploy.bundle import as_tensors
from pnpscale.deploy.description import Description, read_arrays
from pnpscale.inputs.combined import Inputs
from pnpscale.model.encoder import EncoderPlan, converted, plan_for, standardised
from pnpscale.run.defaults import FROZEN
from pnpscale.system.devices import CPU
from pnpscale.system.storage import is_local, locate, write_whole
from pnpscale.tasks import TASKS

PATCH = 14  # about that of any vision transformer, in pixels
LEAST_TOKENS, MOST_ENLARGED, MOST_TOKENS, TOKENS_OF_A_SET = 49, 160, 256, 400_000
SAMPLE = 64  # images from which the features' statistics are taken


def encoder_plan(config: TrainConfig, dataset: Dataset, origin: Description | None) -> dict[str, Any] | None:
    """Small images are enlarged as far as the set's size makes that cheap."""
    name, own, dense = (
        config.model.backbone or "",
        dataset.preprocessing,
        TASKS[config.task or dataset.task].pixels,
    )
    if origin:
        return (
            origin.preprocessing.encoder and origin.preprocessing.encoder | {"dense": dense}
            if own.channels
            else None
        )
    if not (name.startswith(FROZEN) and own.channels):
        return None
    shape = [config.data.crop] * 2 if config.data.crop else own.shape
    affordable = TOKENS_OF_A_SET // sum(split.samples for split in dataset.splits.values())
    enlarged = np.clip(affordable, LEAST_TOKENS, MOST_TOKENS if dense else MOST_ENLARGED)
    tokens = max(min(math.prod(shape) // PATCH**2, MOST_TOKENS), int(enlarged))
    return dataclasses.asdict(plan_for(name.removeprefix(FROZEN), shape, tokens, dense))


@dataclass(frozen=True)
class Encoding:
    """The command writes the weights into `folder`, so that no worker needs the network."""

    config: TrainConfig
    dataset: Dataset
    inputs: Inputs
    folder: UPath

    def prepare(self) -> None:
        if not (saved := self.inputs.preprocessing.encoder) or self._file.exists():
            return
        plan, prefix = EncoderPlan(**saved), "frozen.images."
        if self.config.init:
            arrays = as_tensors(read_arrays(locate(self.config.init)))
            weights = {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
        else:
            weights = converted(plan, self.config.model.backbone_file)
        if len(weights.get("statistics", [[]])[0]) != plan.outputs[1]:
            reader = SplitReader(self.dataset, "train", self.inputs)
            images = (
                torch.from_numpy(
                    reader.read(np.flatnonzero(reader.index["image"]["size"])[:SAMPLE])["images"]
                )
                / 255
            )
            weights = standardised(plan, weights, images[:, : self.config.data.crop, : self.config.data.crop])
        write_whole(self._file, safetensors.torch.save(weights))

    def start(self, device: torch.device, dtype: torch.dtype) -> None:
        """A GPU encodes a view again faster than it could fetch it."""
        if not self.inputs.preprocessing.encoder or self.inputs[0].module:
            return
        root = Path(self.folder.path) if is_local(self.folder) else scratch_folder()
        name = _digest(
            self._file.name, self.config.augment.__dict__ | {"views": 0, "feature_dropout": 0}, dtype
        )
        cache = root / f"{socket.gethostname()}-{name}" if device == CPU else None
        first_test = int(self.dataset.numbers("calibration").max(initial=self.dataset.numbers("val")[-1])) + 1
        self.inputs[0].use(safetensors.torch.load(self._file.read_bytes()), device, dtype, cache, first_test)

    @property
    def _file(self) -> UPath:
        config = self.config
        name = _digest(
            self.inputs.preprocessing.encoder,
            self.dataset.fingerprint,
            config.data.crop,
            config.init,
            config.model.backbone_file,
        )
        return self.folder / f"encoder-{name}.safetensors"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
