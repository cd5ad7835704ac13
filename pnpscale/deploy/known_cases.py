"""Which cases a model has trained or been calibrated on, as Bloom filters."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.data.identity import stored_keys
from pnpscale.data.order import nth_part
from pnpscale.system import ranks

# A case is looked up by two keys in three filters, so that about 1% of new cases match.
BITS_PER_KEY, HASHES, LEAST_BYTES = 13.5, 9, 64
NEGLIGIBLE = 0.02  # a share of new rows that equal a known one by chance
Keys = Callable[[Dataset, str, tuple[str, ...]], np.ndarray]
TRAINED, ALL_USES = ("train", "val"), ("train", "val", "calibration")


@dataclass(frozen=True)
class KnownCases:
    use: str  # train, val or calibration
    data: str  # the fingerprint of their pack
    splits: list[str]  # of that pack
    columns: list[str] = field(default_factory=list)
    chance: float = 0.0  # that a new row equals one of these
    bits: np.ndarray = field(default_factory=lambda: np.zeros(1, np.uint8))

    @classmethod
    def of(
        cls, use: str, dataset: Dataset, splits: list[str], columns: list[str], stored: np.ndarray
    ) -> "KnownCases":
        """`stored` are the splits' `stored_keys`."""
        keys = np.unique(np.concatenate([stored, *map(dataset.source_keys, splits)]))
        bits = np.zeros(8 * max(round(len(keys) * BITS_PER_KEY / 8), LEAST_BYTES), bool)
        for places in _places(keys, len(bits)):
            bits[places] = True
        counts = np.unique(stored, return_counts=True)[1]
        chance = 0 if dataset.preprocessing.channels else counts[counts > 1].sum() / max(len(stored), 1)
        return cls(use, dataset.fingerprint, splits, columns, float(chance), np.packbits(bits))

    def holds(self, keys: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(self.bits).astype(bool)
        return np.logical_and.reduce([keys > 0, *(bits[places] for places in _places(keys, len(bits)))])


def known_among(
    dataset: Dataset,
    split: str,
    known: Sequence[KnownCases],
    uses: Collection[str],
    keys_of: Keys = stored_keys,
) -> np.ndarray:
    """Which of a split's samples a model has met in one of these uses."""
    found, stored = np.zeros(dataset.splits[split].samples, bool), dict[tuple[str, ...], np.ndarray]()
    for cases in known:
        if cases.use not in uses or not len(found):
            continue
        if cases.data == dataset.fingerprint:  # needs no filter, and so has no false matches
            found |= split in cases.splits
        elif cases.bits.any():
            if (columns := tuple(cases.columns)) not in stored:
                stored[columns] = keys_of(dataset, split, columns)
            equal, chance = cases.holds(stored[columns]), cases.chance
            explained = chance + NEGLIGIBLE + 3 * (chance * (1 - chance) / len(equal)) ** 0.5
            found |= cases.holds(dataset.source_keys(split))
            found |= equal & (chance < NEGLIGIBLE or equal.mean() > explained)
    # A known patient's other cases are no news either, but one false match must not take a large group.
    groups = np.unique(dataset.index(split)["group"], return_inverse=True)[1]
    return found | (3 * np.bincount(groups, found) >= np.bincount(groups))[groups]


def _places(keys: np.ndarray, size: int) -> Iterator[np.ndarray]:
    for _ in range(HASHES):
        keys = keys * np.uint64(6364136223846793005) + np.uint64(1)  # Knuth's congruential generator
        yield (keys >> np.uint64(16)) % np.uint64(size)


def remember(use: str, dataset: Dataset, splits: list[str], preprocessing: Preprocessing) -> KnownCases:
    """Each rank reads its share of the samples."""
    columns = list(preprocessing.rows.columns) if preprocessing.rows else []
    own = [
        stored_keys(
            dataset, split, columns, nth_part(dataset.splits[split].samples, ranks.rank(), ranks.count())
        )
        for split in splits
    ]
    return KnownCases.of(use, dataset, splits, columns, np.concatenate(ranks.gather(np.concatenate(own))))
