"""A split as a run uses it: in part, with a rare class repeated, or with its labels dealt out at random."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from pnpscale.data.reader import Arrays, SplitReader


class Subset:
    """Reads as a `SplitReader` does."""

    def __init__(
        self,
        reader: SplitReader,
        fraction: float = 1,
        shuffle_labels: bool = False,
        seed: int = 0,
        repeats: list[int] | None = None,
        left_out: np.ndarray | None = None,
    ) -> None:
        """`repeats` is by label. Copies are adjacent, so that reads stay in runs."""
        samples = nested_part(reader.index, fraction, seed)
        samples = samples if left_out is None else samples[~left_out[samples]]
        labels_from = np.random.default_rng([seed, 3]).permutation(samples) if shuffle_labels else samples
        times = np.array(repeats)[reader.index["label"][labels_from]] if repeats else 1
        self.in_patches = reader.in_patches
        self._reader, self.samples = reader, samples.repeat(times)
        self._labels_from = labels_from.repeat(times) if shuffle_labels else None
        self.index, self.decoders, self.dataset = reader.index[self.samples], reader.decoders, reader.dataset
        for name in {"label", "labels"}.intersection(self.index.dtype.names or ()):
            self.index[name] = reader.index[name][labels_from.repeat(times)]

    def sources(self) -> list[str]:
        sources = self._reader.sources()
        return [sources[sample] for sample in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def members(self, samples: np.ndarray, *names: str) -> Iterator[list[memoryview]]:
        """Of the samples whose labels these have."""
        return self._reader.members(
            (self.samples if self._labels_from is None else self._labels_from)[samples], *names
        )

    def stream(
        self, batches: Iterable[np.ndarray], seeds: Iterable[np.ndarray] | None = None
    ) -> Iterator[Arrays]:
        if self._labels_from is None:
            return self._reader.stream((self.samples[batch] for batch in batches), seeds)
        own, others = (
            self._reader.stream(map(samples.__getitem__, copy))
            for samples, copy in zip((self.samples, self._labels_from), itertools.tee(batches), strict=True)
        )
        return (
            first | {name: second[name] for name in ("labels", "masks") if name in second}
            for first, second in zip(own, others, strict=True)
        )


def nested_part(index: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Sample numbers: that share of each label, a patient at a time. A smaller share lies within a larger."""
    if fraction == 1:
        return np.arange(len(index))
    groups = np.unique(index["group"], return_inverse=True)[1]
    order = np.argsort(np.random.default_rng([seed, 2]).permutation(len(index))[groups], kind="stable")
    by_label = [order[index["label"][order] == label] for label in np.unique(index["label"])]
    kept = [members[: max(round(fraction * len(members)), 1)] for members in by_label]
    return np.sort(np.concatenate([order[:0], *kept]))
