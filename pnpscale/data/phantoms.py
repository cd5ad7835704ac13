"""Generated lesion images whose Bayes-optimal score is known.

Tissue is a Gaussian field. A positive case adds one lesion. A halo is the characteristic that occurs only
around lesions or, alone, in ambiguous cases; it never occurs in a negative one. Everything that can be added
comes from a finite list, so the posterior is a finite sum.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from upath import UPath

from pnpscale.data.dataset import Dataset
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.decode.labels import Label
from pnpscale.system.storage import write_whole

SIZE = 32
MARGIN = 8  # between a lesion's centre and the edge
COUNTS = {"train": 6000, "val": 400, "calibration": 600, "test": 600}
RADII = (2.0, 2.75, 3.5)
CONTRASTS = (0.14, 0.22, 0.30)
# (label, has a lesion, has a halo): its probability
CASES = {
    (Label.NOT_P, False, False): 0.48,
    (Label.P, True, False): 0.28,
    (Label.P, True, True): 0.16,
    (Label.AMBIGUOUS, False, True): 0.08,
}
TARGETS = {Label.NOT_P: 0.0, Label.P: 1.0, Label.AMBIGUOUS: 0.5}
LEVEL, GRAIN, TISSUE = 0.45, 0.05, 0.35  # mean brightness, and the strength of fine and of smooth noise

_offsets = np.fft.fftfreq(SIZE, 1 / SIZE)
_distance = np.hypot(_offsets[:, None], _offsets)  # from pixel (0, 0), wrapping around the edges
_power = GRAIN**2 + TISSUE**2 * np.exp(-((_distance / 3) ** 2))  # the spectrum of the tissue


@dataclass(frozen=True)
class Phantoms:
    images: np.ndarray  # uint8, samples × SIZE × SIZE
    masks: np.ndarray
    labels: np.ndarray
    halos: np.ndarray


def generate(count: int, random: np.random.Generator) -> Phantoms:
    pixels = (
        LEVEL + np.fft.ifft2(np.fft.fft2(random.standard_normal((count, SIZE, SIZE))) * np.sqrt(_power)).real
    )
    cases = [list(CASES)[case] for case in random.choice(len(CASES), count, p=list(CASES.values()))]
    masks: np.ndarray = np.zeros(pixels.shape, np.uint8)
    for image, mask, (_, lesion, halo) in zip(pixels, masks, cases, strict=True):
        radius, centre = random.choice(RADII), tuple(random.integers(MARGIN, SIZE - MARGIN, 2))
        image += np.roll(random.choice(CONTRASTS) * _pattern(radius, lesion, halo), centre, (0, 1))
        mask[:] = np.roll(lesion & (_distance <= radius), centre, (0, 1))
    labels, _, halos = np.array(cases).T
    return Phantoms((pixels.clip(0, 1) * 255).round().astype(np.uint8), masks, labels, halos.astype(bool))


def bayes_scores(images: np.ndarray) -> np.ndarray:
    """P(positive | image) + ½ P(ambiguous | image): an ideal model's output, up to 8-bit rounding."""
    whitened = np.fft.fft2(images / 255 - LEVEL) / _power
    evidence, targets = [], []
    for ((label, lesion, halo), prior), radius in itertools.product(CASES.items(), RADII):
        pattern = np.fft.fft2(_pattern(radius, lesion, halo))
        match = np.fft.ifft2(whitened * pattern.conj()).real[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
        energy = np.mean(np.abs(pattern) ** 2 / _power)
        for contrast in CONTRASTS:
            likelihood_ratio = np.exp(contrast * match - contrast**2 * energy / 2).mean((1, 2))
            evidence.append(prior * likelihood_ratio)
            targets.append(TARGETS[label])
    return np.minimum(np.array(targets) @ np.array(evidence) / np.sum(evidence, 0), 1)


def pack_phantoms(root: UPath, counts: dict[str, int] = COUNTS) -> Dataset:
    """Write real shards, and `truth.csv` with each sample's halo and Bayes-optimal score."""
    random, splits, truth = np.random.default_rng(0), {}, ["key,split,label,halo,bayes_score"]
    keys = itertools.count()
    for split, count in counts.items():
        phantoms = generate(count, random)
        splits[split] = [
            Sample(f"{key:08d}", image[..., None], label, key, mask)
            for image, mask, label, key in zip(
                phantoms.images, phantoms.masks, phantoms.labels, keys, strict=False
            )
        ]
        for sample, halo, score in zip(
            splits[split], phantoms.halos, bayes_scores(phantoms.images), strict=True
        ):
            truth.append(f"{sample.key},{split},{sample.label},{halo:d},{score}")
    dataset = write_dataset(root, "classify", ["lesion"], splits)
    write_whole(root / "truth.csv", "\n".join([*truth, ""]).encode())
    dataset.commit()
    return dataset


def _pattern(radius: float, lesion: bool, halo: bool) -> np.ndarray:
    """A bright disc and a dark ring around it, centred on pixel (0, 0)."""
    disc = 1 / (1 + np.exp(2.5 * (_distance - radius)))
    ring = np.exp(-(((_distance - radius - 2) / 0.9) ** 2))
    return lesion * disc - halo * 0.7 * ring
