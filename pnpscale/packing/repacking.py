"""The splits that cases had in an earlier pack, so that a source can grow without moving them."""

from collections import Counter
from typing import Any

import numpy as np

from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.data.identity import digest, row_key, stored_keys
from pnpscale.packing.items import Item
from pnpscale.packing.scan import Scan
from pnpscale.system.storage import csv_text

CONTEXT_ROWS = 12
_DECIDING = (
    "seed",
    "fold",
    "folds",
    "resplit",
    "group",
    "test_fraction",
    "val_fraction",
    "calibration_fraction",
)


def splitting_keys(config: PackConfig) -> dict[str, Any]:
    return {key: getattr(config, key) for key in (*_DECIDING, "epsilon", "delta")}


def pack_to_follow(config: PackConfig, replaced: Dataset | None) -> Dataset | None:
    """Whoever changes a key that decides the splits, or the meaning of P, wants new ones."""
    if config.splits_from:
        return Dataset.open(config.splits_from)
    if not replaced or (replaced.positive and set(replaced.positive) != set(config.positive)):
        return None
    return (
        replaced if (replaced.splitting or splitting_keys(PackConfig())) == splitting_keys(config) else None
    )


def earlier_splits(earlier: Dataset, items: list[Item], source_keys: np.ndarray) -> dict[Item, str]:
    """By source or, in a pack without those keys, by name. A row that has moved is found by its cells."""
    by_source, by_cells, uses = dict[int | str, str](), dict[int, str](), Counter[int]()
    for split in reversed(SPLITS):  # so that a case which was in several keeps the one that saw most of it
        names = earlier.source_keys(split).tolist() if earlier.splitting else earlier.sources(split)
        by_source |= dict.fromkeys(names, split)
        if rows := earlier.preprocessing.rows:
            keys = stored_keys(earlier, split, rows.columns).tolist()
            uses.update(keys)
            by_cells |= dict.fromkeys(keys, split)
    found = {}
    for item, key in zip(items, source_keys.tolist(), strict=True):
        split_by_source = by_source.get(key if earlier.splitting else csv_text(item.name))
        cells = row_key(item.row) if by_cells and item.row is not None else 0
        if known := by_cells[cells] if uses[cells] == 1 else split_by_source:
            found[item] = known
    return found


def source_keys(items: list[Item], scan: Scan) -> np.ndarray:
    """An image's is the same at any size. Rows can be equal by chance, but not with those above them too."""
    rows = np.array([0 if item in scan.facts else row_key(item.row or {}) for item in items], "<u8")
    sources = (
        scan.facts[item].digest if item in scan.facts else rows[max(at - CONTEXT_ROWS, 0) : at + 1].tobytes()
        for at, item in enumerate(items)
    )
    return np.fromiter(map(digest, sources), "<u8")
