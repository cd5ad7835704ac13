"""The model at step 0: new, on a pretrained backbone, or carried over from an earlier run."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from pnpscale.config.pretrain import PretrainConfig
from pnpscale.config.train import ModelConfig, TrainConfig
from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.errors import UserError
from pnpscale.model import backbones
from pnpscale.model.architecture import Architecture, RowShape
from pnpscale.model.bundle import Description, read_description, read_weights
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.sen.budget import starting_architecture
from pnpscale.sen.edits import Edit, edited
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

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """Weights that are carried over need the scaling and the vocabulary that they learned with."""
        own = self.dataset.preprocessing
        if not self.origin:
            backbone = self._empty(own).backbone
            return backbones.as_trained(backbone.name, own) if backbone else own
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
        unfit = [*(() if self.preprocessing.rows == self.origin.preprocessing.rows else ROW_PARTS)]
        unfit += [] if "head" in parts else ["bias"]
        return [name for name in parts if name not in unfit]

    @cached_property
    def architecture(self) -> Architecture:
        """A layer that is carried over keeps its groups, and gets more if a new model would have more."""
        inherited = self._inherited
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
        had = [name for name in self.carried if name not in model.layers or self._inherited.count(name)]
        return {
            "carried": had,
            "new": [name for name in present if name not in had],
            "frozen": [name for name in present if name in model.frozen],
        }

    def snapshot(self, bias: float) -> Snapshot:
        """Groups and blocks that are added to an earlier model do not change its output."""
        model, seed = self.architecture, self.config.seed
        residual = [name for name, layer in model.layers.items() if layer.residual and self.origin]
        kept = {name: self._inherited.groups.get(name, []) for name in (*self.carried, *residual)}
        before = model.with_groups(model.groups | kept)
        added = (Edit(name, "grow", ids[before.count(name) :], "") for name, ids in model.groups.items())
        return edited(first_snapshot(before, seed, bias, self.weights()), added, seed)

    def weights(self) -> dict[str, Tensor]:
        model = self.architecture
        if self.config.init:
            saved = read_weights(locate(self.config.init))
            return {name: tensor for name, tensor in saved.items() if name.partition(".")[0] in self.carried}
        if model.backbone:
            file = self.config.model.backbone_file
            return backbones.pretrained_weights(model.backbone.name, model.size, model.channels, file)
        return {}

    @cached_property
    def _inherited(self) -> Architecture:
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
        return Architecture(
            self.task,
            size,
            channels,
            model.stem_width,
            model.token_width or (128 if channels else 64),
            model.depth,
            backbone=backbones.describe(model.backbone, size, channels)
            if model.backbone and channels
            else None,
            rows=RowShape(rows.symbols, len(rows.fields), rows.words, rows.usual_words) if rows else None,
            prototypes=config.ssl.prototypes
            if isinstance(config, PretrainConfig) and config.ssl.kind == "dino"
            else 0,
        )

    def _model_config(self) -> ModelConfig:
        """An earlier run decides the widths and the backbone."""
        own = self.config.model
        if not self.origin:
            return own
        old = self.origin.architecture
        theirs = ModelConfig(
            old.stem_width,
            old.token_width,
            max(old.depth, own.depth),
            old.backbone.name if old.backbone else None,
        )
        own = dataclasses.replace(own, backbone=own.backbone and backbones.plain_name(own.backbone))
        for key in ("stem_width", "token_width", "backbone"):
            if getattr(own, key) not in (getattr(ModelConfig(), key), getattr(theirs, key)):
                raise UserError(
                    f"init has model.{key}={getattr(theirs, key)}, which cannot change. Leave that key out."
                )
        return theirs
