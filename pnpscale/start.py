"""The model at step 0: new, on a pretrained backbone, or carried over from an earlier run."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pnpscale.config.pretrain import PretrainConfig
from pnpscale.config.train import ModelConfig, TrainConfig
from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.errors import UserError
from pnpscale.model.architecture import Architecture, RowShape
from pnpscale.model.description import Description, read_description, read_known
from pnpscale.model.known_cases import TRAINED, KnownCases, known_among
from pnpscale.sen.budget import starting_architecture
from pnpscale.storage import locate

ROW_PARTS = ("symbols", "slots", "row_projection")


@dataclass(frozen=True)
class Start:
    config: TrainConfig
    dataset: Dataset
    task: str

    @cached_property
    def origin(self) -> Description | None:
        return read_description(locate(self.config.init)) if self.config.init else None

    @property
    def audit(self) -> list[str]:
        """A shortcut that the earlier model has learned comes along with its weights."""
        inherited = self.origin.provenance.get("audit", []) if self.origin else []
        own = self.dataset.audit
        return own + [f"In the data of init: {text}" for text in inherited if text not in own]

    def known(self) -> list[KnownCases]:
        """The cases whose labels the earlier model has learned from."""
        known = read_known(locate(self.config.init)) if self.config.init else []
        return [cases for cases in known if cases.use in TRAINED]

    def met_before(self) -> dict[str, np.ndarray]:
        """Which held-out samples cannot serve as such. Those that only validated may do so again."""
        uses = {"val": ("train",), "calibration": TRAINED, "test": TRAINED}
        known = self.known() if self.task != "pretrain" else []
        return {split: known_among(self.dataset, split, known, uses[split]) for split in uses if known}

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """Weights that are carried over need the scaling and the vocabulary that they learned with."""
        own = self.dataset.preprocessing
        if not self.origin:
            backbone = self._empty(own).backbone
            return dataclasses.replace(own, mean=backbone.mean, std=backbone.std) if backbone else own
        theirs = self.origin.preprocessing
        if own.channels and theirs.channels:
            if own.channels != theirs.channels:
                raise UserError(
                    f"{own.channels}-channel data does not fit init. Pack it with channels={theirs.channels}."
                )
            own = dataclasses.replace(own, mean=theirs.mean, std=theirs.std)
        same_columns = own.rows and theirs.rows and own.rows.columns == theirs.rows.columns
        return dataclasses.replace(own, rows=theirs.rows) if same_columns else own

    @cached_property
    def carried(self) -> list[str]:
        """The parts that start from trained weights. A layer counts even if it had no groups."""
        new = self._empty(self.preprocessing)
        parts = ["backbone"] if new.backbone else []
        if not self.origin:
            return parts
        old = self.origin.architecture
        layers = (
            name
            for name, layer in new.layers.items()
            if name in old.layers
            and dataclasses.replace(old.layers[name], positions=layer.positions, follows=layer.follows)
            == layer
        )
        parts += [*layers, *(name for name, shape in new.ungated.items() if old.ungated.get(name) == shape)]
        unfit = [] if self.preprocessing.rows == self.origin.preprocessing.rows else [*ROW_PARTS]
        unfit += [] if "head" in parts else ["bias"]
        return [name for name in parts if name not in unfit]

    @cached_property
    def architecture(self) -> Architecture:
        """A layer that is carried over keeps its groups, and gets more if a new model would have more."""
        inherited = self.inherited
        usual = starting_architecture(self.config.sen, inherited)
        counts = {
            name: inherited.count(name)
            if name in inherited.frozen
            else max(inherited.count(name), usual.count(name))
            for name in inherited.layers
        }
        return inherited.with_groups({name: list(range(count)) for name, count in counts.items()})

    @property
    def parts(self) -> dict[str, list[str]]:
        """What the user is told."""
        model = self.architecture
        present = [*(["backbone"] if model.backbone else []), *model.groups, *model.ungated]
        had = [name for name in self.carried if name not in model.layers or self.inherited.count(name)]
        return {
            "carried": had,
            "new": [name for name in present if name not in had],
            "frozen": [name for name in present if name in model.frozen],
        }

    @cached_property
    def inherited(self) -> Architecture:
        """With only the groups that are carried over."""
        new, old = self._empty(self.preprocessing), self.origin and self.origin.architecture
        heads = [name for name, layer in new.layers.items() if layer.kind in ("head", "decoder")]
        frozen = [
            name for name in self.carried if self.config.freeze and name not in (*heads, "bias", "prototypes")
        ]
        groups = {name: list(range(old.count(name))) for name in self.carried} if old else {}
        return dataclasses.replace(new, frozen=frozen).with_groups(groups)

    def _empty(self, preprocessing: Preprocessing) -> Architecture:
        config, model, rows = self.config, self._model_config(), preprocessing.rows
        size, channels = config.data.crop or preprocessing.size, preprocessing.channels
        if model.backbone and not channels and not self.origin:
            raise UserError(f"model.backbone is for images, and {self.dataset.root} has none.")
        backbone, ssl = None, config.ssl if isinstance(config, PretrainConfig) else None
        if model.backbone and channels:
            from pnpscale.model.backbones import describe  # imports torch

            backbone = describe(model.backbone, size, channels)
        return Architecture(
            self.task,
            size,
            channels,
            model.stem_width,
            model.token_width or (128 if channels else 64),
            model.depth,
            backbone=backbone,
            rows=RowShape(rows.symbols, len(rows.fields), rows.words, rows.usual_words) if rows else None,
            prototypes=ssl.prototypes if ssl and ssl.kind == "dino" else 0,
        )

    def _model_config(self) -> ModelConfig:
        """An earlier run decides the widths and the backbone."""
        # With a hub's prefix, timm would go online even to build the network.
        name = self.config.model.backbone
        own = dataclasses.replace(
            self.config.model, backbone=name and name.removeprefix("hf-hub:").removeprefix("timm/")
        )
        if not self.origin:
            return own
        old = self.origin.architecture
        theirs = ModelConfig(
            old.stem_width,
            old.token_width,
            max(old.depth, own.depth),
            old.backbone.name if old.backbone else None,
        )
        for key in ("stem_width", "token_width", "backbone"):
            if getattr(own, key) not in (getattr(ModelConfig(), key), getattr(theirs, key)):
                raise UserError(
                    f"init has model.{key}={getattr(theirs, key)}, which cannot change. Leave that key out."
                )
        return theirs
