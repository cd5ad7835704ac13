"""Folds as views of one pack. They divide its training and calibration cases, a patient at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pnpscale.data.dataset import Dataset, Split, labels_of
from pnpscale.decode.labels import Label

POOLED = ("train", "calibration")  # val guides every fold, and so takes no part in the band


def fold_of_each(dataset: Dataset, folds: int, seed: int, splits: Sequence[str] = POOLED) -> np.ndarray:
    """For the pooled samples. Groups are dealt out in turn, by their rarest label and then by size."""
    index = np.concatenate([dataset.index(split) for split in splits])
    _, groups, sizes = np.unique(index["group"], return_inverse=True, return_counts=True)
    rarest = np.full(len(sizes), np.inf)
    kinds = labels_of(index) + len(Label) * np.arange(labels_of(index).shape[1])
    rarity = np.bincount(kinds.ravel())[kinds] * len(Label) * kinds.shape[1] + kinds
    np.minimum.at(rarest, groups, rarity.min(1))
    order = np.lexsort((np.random.default_rng([seed, 4]).random(len(sizes)), sizes, rarest))
    return (np.argsort(order) % folds)[groups]


Part = tuple[Sequence[str], np.ndarray]  # some splits, and which of their samples are taken


@dataclass(frozen=True)
class Fold(Dataset):
    """A pack, some of whose splits are replaced by `parts` of it."""

    whole: Dataset | None = None
    parts: dict[str, Part] | None = None

    @classmethod
    def of(cls, whole: Dataset, **parts: Part) -> "Fold":
        splits = dict(whole.splits)
        for name, (sources, taken) in parts.items():
            labels = np.concatenate([whole.index(split)["label"] for split in sources])[taken]
            shards = [shard for split in sources for shard in whole.splits[split].shards]
            splits[name] = Split(shards, np.bincount(labels, minlength=len(Label)).tolist())
        fields: dict[str, Any] = vars(whole) | {"splits": splits}
        return cls(**fields, whole=whole, parts=parts)

    def index(self, split: str) -> np.ndarray:
        assert self.whole and self.parts
        (sources, taken), indexes, shards = self.parts.get(split, ([split], slice(None))), [], 0
        for source in sources:
            indexes.append(self.whole.index(source))
            indexes[-1]["shard"] += shards
            shards += len(self.whole.splits[source].shards)
        return np.concatenate(indexes)[taken]

    def numbers(self, split: str) -> np.ndarray:
        assert self.whole and self.parts
        sources, taken = self.parts.get(split, ([split], slice(None)))
        return np.concatenate(list(map(self.whole.numbers, sources)))[taken]
