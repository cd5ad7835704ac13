"""Small images whose limit is known by construction."""

import itertools

import numpy as np
from upath import UPath

from pnpscale.data.writer import Sample, write_dataset

SIDE, PATTERNS = 8, 128
Random = np.random.Generator


def pack_planted(root: UPath, name: str, seed: int) -> None:
    random, keys = np.random.default_rng([seed, 7]), itertools.count()
    counts = {"train": 160 if name == "data" else 4000, "val": 256, "test": 1024}
    make = {"capacity": _two_signs, "data": _patterns}.get(name, _noisy_stripes)
    cases = zip(keys, *make(sum(counts.values()), random), strict=False)
    splits = {
        split: [
            Sample(f"{key:05d}", (128 + 60 * image).clip(0, 255).astype(np.uint8), int(label), key)
            for key, image, label in itertools.islice(cases, count)
        ]
        for split, count in counts.items()
    }
    write_dataset(root, "classify", [name], splits).commit()


def _two_signs(count: int, random: Random) -> tuple[np.ndarray, np.ndarray]:
    """P where two numbers have the same sign. They share pixels, so one filter sees one mixture of them."""
    numbers, images = random.uniform(-1, 1, (count, 2)), np.zeros((count, SIDE, SIDE, 3))
    images[:, :4:2, ::2, :2] = numbers[:, None, None]  # even places are under one position of a filter each
    images[:, 4::2, ::4, 2] = 1  # a yardstick, since a norm takes the numbers' size away
    return images, numbers.prod(1) > 0


def _patterns(count: int, random: Random) -> tuple[np.ndarray, np.ndarray]:
    """No pattern tells anything about another, so each must have been seen."""
    kinds = random.integers(PATTERNS, size=count)
    return random.normal(size=(PATTERNS, SIDE, SIDE, 1))[kinds], kinds % 2


def _noisy_stripes(count: int, random: Random) -> tuple[np.ndarray, np.ndarray]:
    """Stripes across or down, with a tenth of the labels flipped. The best Brier score is 0.09."""
    down = random.random(count) < 0.5
    across = np.broadcast_to((-1.0) ** np.arange(SIDE)[:, None], (SIDE, SIDE))
    images = np.where(down[:, None, None], across.T, across) + random.normal(0, 0.3, (count, SIDE, SIDE))
    return images[..., None], down ^ (random.random(count) < 0.1)
