"""All the inputs of one model. A new kind of input is listed here."""

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnpscale.config.train import AugmentConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Preprocessing
from pnpscale.inputs.base import Change, Input
from pnpscale.inputs.encoded import EncodedImages, FeatureTokenizer
from pnpscale.inputs.images import Images, ImageTokenizer
from pnpscale.inputs.occlusion import falls_of
from pnpscale.inputs.rows import Rows, RowTokenizer
from pnpscale.inputs.volumes import Volumes, VolumeTokenizer
from pnpscale.model.architecture import Backbone, Tokenizer


class Inputs(list[Input]):
    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        images = Volumes if preprocessing.volume else EncodedImages if preprocessing.encoder else Images
        self += [images(preprocessing)] if preprocessing.channels else []
        self += [Rows(preprocessing.rows)] if preprocessing.rows else []
        self.layout = [array for each in self for array in each.layout]
        self.modalities = [name for each in self for name in each.modalities]

    def augmented(
        self,
        config: AugmentConfig,
        cases: int,
        batch: Batch,
        draws: Draws,
        tokenizers: Mapping[str, Tokenizer],
    ) -> Batch:
        """A case with several modalities may also lose one."""
        for each in self:
            batch = each.augmented(batch, draws, config, tokenizers[each.kind], cases)
        if not (present := [(each, *entry) for each in self for entry in each.present(batch).items()]):
            return batch
        has = torch.stack([cases for _, _, cases in present], 1)
        chance, choice = draws(2).abs().T
        loses = (chance < config.modality_dropout) & (has.sum(1) > 1)
        chosen = has & (has.cumsum(1) == (choice * has.sum(1)).ceil()[:, None])
        for (each, modality, _), losing in zip(present, chosen.T, strict=True):
            batch = each.without(batch, modality, losing & loses)
        return batch

    def scaled(self, batch: Batch) -> Batch:
        for each in self:
            batch = each.scaled(batch)
        return batch

    def encoded(self, batch: Batch, piece: int) -> Batch:
        for each in self:
            batch = each.encoded(batch, piece)
        return batch

    def normalised(self, batch: Batch, dtype: torch.dtype) -> Batch:
        for each in self:
            batch = each.normalised(batch)
        return {
            name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in batch.items()
        }

    def only(self, modalities: Collection[str], batch: Batch, _: np.ndarray) -> Batch:
        for each in self:
            for modality, has in each.present(batch).items():
                batch = batch if modality in modalities else each.without(batch, modality, has)
        return batch

    @cached_property
    def changes(self) -> dict[str, Change | None]:
        changes = {name: change for each in self for name, change in each.changes().items()}
        return {"none": None, **changes} if changes else {}

    @cached_property
    def omissions(self) -> dict[str, Change | None]:
        names = self.modalities
        alone = {f"only the {name}": partial(self.only, [name]) for name in names}
        lacking = {f"all but the {name}": partial(self.only, set(names) - {name}) for name in names}
        return {"all": None, **alone, **(lacking if len(names) > 2 else {})} if len(names) > 1 else {}

    def explained(
        self, logits: Callable[[Batch], Tensor], case: Batch, at_once: int, windows: int
    ) -> list[dict[str, Any]]:
        """For each question. `case` is a scaled batch of one."""
        each = filter(None, [own.explained(falls_of(logits, case, at_once), case, windows) for own in self])
        return [dict(ChainMap(*parts)) for parts in zip(*each, strict=True)]

    def view_name(self, view: int) -> str:
        """Of a `Shift`."""
        named = [name for each in self for name in each.trait_names]
        return "their scores" if not view else named[view] if -view <= len(named) else self[0].other_traits


def tokenizers_from_json(saved: dict[str, Any]) -> dict[str, Tokenizer]:
    """From a stored architecture. Before format 4 their fields stood among its own, and images had a side."""
    kinds = saved.get("tokenizers") or {
        "images": saved["channels"]
        and {"shape": [saved["size"]] * 2, "channels": saved["channels"], "backbone": saved.get("backbone")},
        "rows": saved.get("rows"),
    }
    kinds = copy.deepcopy(kinds)
    if (images := kinds.get("images")) and (network := images["backbone"]):
        grids = {"grids": [[side] * 2 for side in network.pop("sides")]} if "sides" in network else {}
        images["backbone"] = Backbone(**network | grids)
    plain = VolumeTokenizer if images and len(images["shape"]) == 3 else ImageTokenizer
    types = {"images": FeatureTokenizer if images and "grid" in images else plain, "rows": RowTokenizer}
    return {kind: types[kind](**own) for kind, own in kinds.items() if own}
