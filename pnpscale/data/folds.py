"""Folds as views of one pack. They divide its training and calibration cases, a patient at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pnpscale.data.dataset import Dataset, Split
from pnpscale.decode.labels import Label

POOLED = ("train", "calibration")  # val guides every fold, and so takes no part in the band


def fold_of_each(dataset: Dataset, folds: int, seed: int) -> np.ndarray:
    """For the pooled samples. Groups are dealt out in turn, by their rarest label and then by size."""
    index = np.concatenate([dataset.index(split) for split in POOLED])
    _, groups, sizes = np.unique(index["group"], return_inverse=True, return_counts=True)
    rarest = np.full(len(sizes), np.inf)
    np.minimum.at(rarest, groups, np.bincount(index["label"])[index["label"]] * len(Label) + index["label"])
    order = np.lexsort((np.random.default_rng([seed, 4]).random(len(sizes)), sizes, rarest))
    return (np.argsort(order) % folds)[groups]


@dataclass(frozen=True)
class Fold(Dataset):
    """Its training split is the pooled samples that it `keeps`."""

    whole: Dataset | None = None
    keeps: np.ndarray | None = None

    @classmethod
    def of(cls, whole: Dataset, keeps: np.ndarray) -> "Fold":
        labels = np.concatenate([whole.index(split)["label"] for split in POOLED])[keeps]
        shards = [shard for split in POOLED for shard in whole.splits[split].shards]
        splits = whole.splits | {"train": Split(shards, np.bincount(labels, minlength=len(Label)).tolist())}
        fields: dict[str, Any] = vars(whole) | {"splits": splits}
        return cls(**fields, whole=whole, keeps=keeps)

    def index(self, split: str) -> np.ndarray:
        assert self.whole
        if split != "train":
            return self.whole.index(split)
        first, second = map(self.whole.index, POOLED)
        second["shard"] += len(self.whole.splits["train"].shards)
        return np.concatenate([first, second])[self.keeps]

    def numbers(self, split: str) -> np.ndarray:
        assert self.whole
        return (
            np.concatenate(list(map(self.whole.numbers, POOLED)))[self.keeps]
            if split == "train"
            else self.whole.numbers(split)
        )
