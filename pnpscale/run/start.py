"""The model at step 0: new, on a pretrained backbone, or carried over from an earlier run."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from pnpscale.config.train import ModelConfig, TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.deploy.description import Description, read_description, read_known
from pnpscale.deploy.known_cases import TRAINED, KnownCases, known_among
from pnpscale.inputs.combined import Inputs
from pnpscale.model.architecture import Architecture
from pnpscale.model.encoder import EncoderPlan
from pnpscale.run.defaults import FROZEN
from pnpscale.run.encoder_plan import encoder_plan
from pnpscale.sen.budget import flop_budget, smallest_architecture, starting_architecture
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from pnpscale.tasks import TASKS
from pnpscale.tasks.base import Task

# By whether a task answers for pixels: the share of a budget that is left for the layers after an encoder.
TRAINED_SHARE = {True: 0.15, False: 0.01}


@dataclass(frozen=True)
class StartingModel:
    config: TrainConfig
    dataset: Dataset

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
        known = self.known() if self.task.labelled else []
        return {split: known_among(self.dataset, split, known, uses[split]) for split in uses if known}

    @cached_property
    def inputs(self) -> Inputs:
        own, origin = self.dataset.preprocessing, self.origin.preprocessing if self.origin else None
        own = dataclasses.replace(own, encoder=encoder_plan(self.config, self.dataset, self.origin))
        for each in Inputs(own):
            own = each.for_model(own, origin, each.tokenizer(self.config, self._model_config().backbone))
        return Inputs(own)

    @property
    def task(self) -> Task:
        return cast(Task, self._empty.task)

    @cached_property
    def carried(self) -> list[str]:
        """The parts that start from trained weights. A layer counts even if it had no groups."""
        new = self._empty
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
        unfit = [name for each in self.inputs for name in each.unfit_parts(self.origin.preprocessing)]
        unfit += (
            [] if "head" in parts and self.origin.questions == self.dataset.questions else ["head", "bias"]
        )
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

    @cached_property
    def budgets(self) -> tuple[int | None, int | None]:
        """The FLOPs that the frozen encoder may end with, and those of each fold's own layers."""
        sen, members, saved = self.config.sen, self.config.folds or 1, self.inputs.preprocessing.encoder
        plan, own = saved and EncoderPlan(**saved), members * self.architecture.flops
        whole = plan.flops if plan else 0
        if not (total := flop_budget(sen, whole + own)):
            return None, None
        least = (
            own + 2 * plan.embedding_flops
            if plan
            else members * smallest_architecture(sen, self.architecture).flops
        )
        if total < least:
            raise UserError(
                f"The model starts at {whole + own} FLOPs, and SEN cannot cut it below {least}, which is "
                f"sen.keep={math.ceil(100 * least / (whole + own)) / 100}. Raise sen.keep or sen.max_flops."
            )
        if plan:
            own = max(own, int(TRAINED_SHARE[self.task.pixels] * total), total - whole)
        return (total - own, own // members) if plan else (None, total // members)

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
        new, old = self._empty, self.origin and self.origin.architecture
        heads = [name for name, layer in new.layers.items() if layer.kind in ("head", "decoder")]
        frozen = [
            name for name in self.carried if self.config.freeze and name not in (*heads, "bias", "prototypes")
        ]
        groups = {name: list(range(old.count(name))) for name in self.carried} if old else {}
        return dataclasses.replace(new, frozen=frozen).with_groups(groups)

    @cached_property
    def _empty(self) -> Architecture:
        model = self._model_config()
        tokenizers = {each.kind: each.tokenizer(self.config, model.backbone) for each in self.inputs}
        task = TASKS[self.config.task or self.dataset.task].configured(self.config, tokenizers)
        if task.labelled and self.dataset.questions:
            task = dataclasses.replace(task, questions=len(self.dataset.questions))
        width = model.token_width or max(each.token_width for each in self.inputs)
        empty = Architecture(task, tokenizers, model.stem_width, width, model.depth)
        if self.config.model.backbone not in (None, "none") and not (
            self.dataset.preprocessing.channels or self.origin
        ):
            raise UserError(f"model.backbone is for images, and {self.dataset.root} has none.")
        return empty

    def _model_config(self) -> ModelConfig:
        """An earlier run decides the widths and the backbone."""
        # With a hub's prefix, timm would go online even to build the network.
        name = self.config.model.backbone
        name = None if not name or name == "none" or name.startswith(FROZEN) else name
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
