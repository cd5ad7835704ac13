"""A run's frozen encoder: its weights, and the cache of its work."""

import dataclasses
import hashlib
import io
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from upath import UPath

from pnpscale.data.dataset import Preprocessing
from pnpscale.data.reader import SplitReader
from pnpscale.data.record_cache import RecordCache
from pnpscale.data.subset import Subset
from pnpscale.deploy.bundle import as_tensors
from pnpscale.deploy.description import read_arrays
from pnpscale.model.encoder import UNSCALED, Encoder, EncoderPlan, converted, statistics_of
from pnpscale.run.defaults import tuning_device
from pnpscale.run.encoder_cut import EncoderCut, shares_to_try
from pnpscale.run.encoder_tuning import tuned
from pnpscale.run.start import StartingModel
from pnpscale.sen.cutting import AT_ONCE
from pnpscale.system.devices import CPU, full_precision
from pnpscale.system.storage import is_local, locate, remove, write_json, write_whole
from pnpscale.system.workers import in_own_process

SAMPLE = 64  # images from which the features' statistics are taken
CUT = "encoder.json"


@dataclass(frozen=True)
class Encoding:
    """The command writes the weights into `folder`, so that no worker needs the network."""

    model: StartingModel
    run: UPath
    folder: UPath
    training_reader: Callable[[], Subset]

    def prepare(self) -> None:
        if not self.model.inputs.preprocessing.encoder:
            return
        cut, shared = None, self.folder / f"cut-{self._settings}.json"
        with torch.no_grad(), full_precision():
            # The run keeps the choice, since another machine's rounding could tip it.
            if self._is_cut and not self.cut:
                if not shared.exists():
                    print("Finding what the encoder can do without, on validation cases.", flush=True)
                    cut = self._cut()
                    write_json(shared, cut.choice(), shared=True)
                write_whole(self.run / CUT, shared.read_bytes())
            if not self._untuned.exists():
                kept = self.cut.get("kept")
                weights = (cut or self._cut()).encoder(kept).state_dict() if kept else self._whole()
                write_whole(self._untuned, safetensors.torch.save(weights), shared=True)
        if not self._file.exists():
            in_own_process(self._tune)  # a GPU may admit only one process, and a worker needs it next

    def _tune(self) -> None:
        encoder = Encoder(self._plan, safetensors.torch.load(self._untuned.read_bytes()))
        weights = tuned(encoder, self.model, self.training_reader(), tuning_device(self.model.config))
        write_whole(self._file, safetensors.torch.save(self._standardised(weights)), shared=True)

    def discard(self) -> None:
        """Once the run is finished, unless the user has named a cache to keep."""
        if not self.model.config.run.cache:
            remove(self.folder)

    def start(self, device: torch.device, dtype: torch.dtype) -> None:
        """A GPU encodes a view again faster than it could fetch it."""
        inputs = self.model.inputs
        if not inputs.preprocessing.encoder or inputs[0].module:
            return
        name = f"{socket.gethostname()}-{_digest(self._file.name, self._views, dtype)}"
        cache = RecordCache(name, Path(self.folder.path) if is_local(self.folder) else None)
        self.load(device, dtype, cache if device == CPU else None)
        for path in self.shared_tokens.glob("*.npy") if device == CPU else ():
            view, first = map(int, path.stem.split("-"))
            if not cache.get(view, first, np.empty(self._plan.outputs, np.float16)):
                for case, features in enumerate(np.load(io.BytesIO(path.read_bytes())), first):
                    cache.put(view, case, features)

    def load(self, device: torch.device, dtype: torch.dtype, cache: RecordCache | None = None) -> None:
        dataset, weights = self.model.dataset, safetensors.torch.load(self._file.read_bytes())
        first_test = int(dataset.numbers("calibration").max(initial=dataset.numbers("val")[-1])) + 1
        self.model.inputs[0].use(weights, device, dtype, cache, first_test)

    @property
    def shared_tokens(self) -> UPath:
        """Where a cluster leaves the views that it has encoded ahead, as VIEW-FIRST_CASE.npy."""
        return self.folder / f"tokens-{_digest(self._file.name, self._views, self.model.config.precision)}"

    @property
    def cut(self) -> dict[str, Any]:
        """As `EncoderCut.choice` gives it. Empty if none was tried."""
        return json.loads((self.run / CUT).read_bytes()) if self._is_cut and (self.run / CUT).exists() else {}

    @property
    def preprocessing(self) -> Preprocessing:
        """With the encoder as it has been cut, once it has started."""
        own, encoder = self.model.inputs.preprocessing, cast(Encoder | None, self.model.inputs[0].module)
        return dataclasses.replace(own, encoder=dataclasses.asdict(encoder.plan) if encoder else None)

    @cached_property
    def _is_cut(self) -> bool:
        config = self.model.config
        plan = self.model.inputs.preprocessing.encoder
        budget = self.model.budgets[0]
        if not plan or not self.model.dataset.index("val")["image"]["size"].any():
            return False
        if budget and budget < EncoderPlan(**plan).flops:
            return True
        declined = budget or config.sen.keep or config.sen.rule == "none"
        return not (declined or config.init or self.model.task.pixels) and bool(
            shares_to_try(self.model.dataset)
        )

    def _cut(self) -> EncoderCut:
        return EncoderCut(self.model, Encoder(self._plan, self._given() | {"statistics": UNSCALED}))

    @property
    def _plan(self) -> EncoderPlan:
        return EncoderPlan(**self.model.inputs.preprocessing.encoder or {})

    def _given(self) -> dict[str, Tensor]:
        config, prefix = self.model.config, "frozen.images."
        if not config.init:
            return converted(self._plan, config.model.backbone_file)
        arrays = as_tensors(read_arrays(locate(config.init)))
        return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

    def _whole(self) -> dict[str, Tensor]:
        weights = self._given()
        fits = len(weights.get("statistics", [[]])[0]) == self._plan.outputs[1]
        return weights if fits else self._standardised(weights)

    def _standardised(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        config, plan = self.model.config, self._plan
        reader = SplitReader(self.model.dataset, "train", self.model.inputs)
        images = reader.read(np.flatnonzero(reader.index["image"]["size"])[:SAMPLE])["images"]
        parts = (torch.from_numpy(images[:, : config.data.crop, : config.data.crop]) / 255).split(AT_ONCE)
        features = torch.cat(list(map(Encoder(plan, weights | {"statistics": UNSCALED}), parts)))
        return weights | {"statistics": statistics_of(features)}

    @property
    def _views(self) -> dict[str, Any]:
        return vars(self.model.config.augment) | {"views": 0, "feature_dropout": 0}

    @property
    def _settings(self) -> str:
        config = self.model.config
        whole = (
            self._plan,
            self.model.dataset.fingerprint,
            config.data.crop,
            config.init,
            config.model.backbone_file,
        )
        cut = self.model.budgets[0], config.sen.ranking, config.data.label_fraction, self._views
        return _digest(*whole, *(cut if self._is_cut else ()))

    @property
    def _untuned(self) -> UPath:
        return self.folder / f"encoder-{_digest(self._settings, self.cut.get('kept'))}.safetensors"

    @property
    def _file(self) -> UPath:
        config, file = self.model.config, self._untuned
        tuning = config.model.tuning_epochs, config.seed, vars(config.data) | {"path": None}, self._views
        return file.with_name(f"tuned-{_digest(file.name, *tuning)}.safetensors") if tuning[0] else file


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
