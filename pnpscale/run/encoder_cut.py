"""How far a run cuts its frozen encoder. Only validation cases and unlabelled ones have a say.

The band's scores are of other cases, so all folds can share the result.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnpscale.data.dataset import Dataset
from pnpscale.data.subset import Subset
from pnpscale.decode.labels import Label
from pnpscale.inputs.augment import DRAWS, augment
from pnpscale.model.encoder import Encoder
from pnpscale.run.start import StartingModel
from pnpscale.sen.cutting import AT_ONCE, Cutter, Kept, depths_to_try

# The shares of the FLOPs that are tried in turn by default, with the validation patients that can judge each.
SHARES = {0.4: 200, 0.7: 100}
FITTING_TOKENS, CHECKING_TOKENS, MOST_VIEWS = 6144, 16_000, 8
TOLERANCE = 0.05  # a rise of the probe's error that is no loss, as a share of the error of guessing
SURE = 1.65  # standard errors, beyond which a rise is more than chance
PROBE_FOLDS, PROBE_TOKENS = 4, 64  # the second is per image


@dataclass(frozen=True)
class Views:
    images: Tensor
    labels: Tensor  # of each image, or of each of its pixels
    groups: np.ndarray


def shares_to_try(dataset: Dataset) -> list[float]:
    patients = len(np.unique(dataset.index("val")["group"]))
    return [share for share, needed in SHARES.items() if patients >= needed]


class EncoderCut:
    def __init__(self, start: StartingModel, whole: Encoder) -> None:
        self._start, self._whole = start, whole
        self._cutter = Cutter(whole, self._views(FITTING_TOKENS, 0, with_unlabelled=True).images)
        self._latest: tuple[Kept, Encoder] = [], whole

    def choice(self) -> dict[str, Any]:
        """The groups that are `kept`, or None for all, and the best cut that was `tried` at each cost."""
        whole, budget, ranking = self._whole.plan, self._start.budgets[0], self._start.config.sen.ranking
        base, guessing = self._errors(self._whole), self._targets.var((0, 1), correction=0).mean().item()
        tried: list[dict[str, Any]] = [{"flops": whole.flops, "agreement": 1.0, "error": base.mean()}]
        for flops in (
            [budget] if budget else [int(share * whole.flops) for share in shares_to_try(self._start.dataset)]
        ):
            options = (
                self._cutter.kept(flops, blocks, ranking) for blocks in depths_to_try(whole, flops, ranking)
            )
            cuts = ((kept, *self._cutter.refitted(kept)) for kept in options)
            kept, encoder, agreement = max(cuts, key=lambda cut: cut[2])
            errors, self._latest = self._errors(encoder), (kept, encoder)
            tried.append({"flops": encoder.plan.flops, "agreement": agreement, "error": errors.mean()})
            chance = SURE * (errors - base).std() / len(errors) ** 0.5
            if budget or (errors - base).mean() <= max(chance, TOLERANCE * guessing):
                return {"kept": kept, "tried": tried}
        return {"kept": None, "tried": tried}

    def encoder(self, kept: Kept) -> Encoder:
        return self._latest[1] if self._latest[0] == kept else self._cutter.refitted(kept)[0]

    @cached_property
    def _checking(self) -> Views:
        # Under a budget the check decides nothing, and is only reported.
        return self._views(CHECKING_TOKENS // (4 if self._start.budgets[0] else 1), 1, with_unlabelled=False)

    @cached_property
    def _targets(self) -> Tensor:
        """Views × tokens × questions."""
        start, tokens, members = self._start, self._whole.plan.outputs[0], self._checking.labels == Label.P
        each = members.unbind(1) if start.task.questions > 1 else [members]
        return torch.cat([start.task.coverage(start.architecture, own, tokens) for own in each], 2)[
            :, self._places
        ]

    @property
    def _places(self) -> Tensor:
        return torch.randperm(self._whole.plan.outputs[0], generator=torch.Generator().manual_seed(0))[
            :PROBE_TOKENS
        ]

    def _errors(self, encoder: Encoder) -> np.ndarray:
        """For each patient, the squared error of a ridge regression that has learned from others."""
        from sklearn.linear_model import Ridge  # slow to import
        from sklearn.model_selection import GroupKFold, cross_val_predict

        features = torch.cat(
            [encoder(part)[:, self._places] for part in self._checking.images.split(AT_ONCE)]
        )
        patients = np.unique(self._checking.groups, return_inverse=True)[1].repeat(features.shape[1])
        x, y = features.flatten(0, 1).numpy(), self._targets.flatten(0, 1).numpy()
        if patients.max() < PROBE_FOLDS:
            return np.zeros(1)
        scores = cross_val_predict(Ridge(x.shape[1] / 2), x, y, groups=patients, cv=GroupKFold(PROBE_FOLDS))
        return np.bincount(patients, np.square(scores.reshape(y.shape).clip(0, 1) - y).mean(1)) / np.bincount(
            patients
        )

    def _views(self, tokens: int, seed: int, with_unlabelled: bool) -> Views:
        """Augmented, so that the cut holds for images that look a little different too."""
        start, random = self._start, np.random.default_rng(seed)
        count, parts = tokens // math.prod(self._whole.plan.grid) + 2, []
        for split in ("val", "train") if with_unlabelled else ("val",):
            whole = start.task.reader(start.dataset, split, start.inputs)
            reader = Subset(whole, start.config.data.label_fraction if split == "val" else 1)
            usable = (reader.index["label"] == Label.IGNORE) == (split == "train")
            if len(samples := np.flatnonzero(usable & (reader.index["image"]["size"] > 0))[:count]):
                parts.append(next(reader.stream([samples])) | {"groups": reader.index["group"][samples]})
        cases = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.tile(random.permutation(len(cases["groups"])), MOST_VIEWS)[:count]
        own = {
            name: torch.from_numpy(cases[name][order])
            for name in ("images", "masks", "labels")
            if name in cases
        }
        draws = torch.from_numpy(random.uniform(-1, 1, (len(order), DRAWS))).float()
        shape = [start.config.data.crop] * 2 if start.config.data.crop else start.inputs.preprocessing.shape
        images, masks = augment(own["images"], own.get("masks"), draws, start.config.augment, shape)
        return Views(images, own["labels"] if masks is None else masks, cases["groups"][order])
