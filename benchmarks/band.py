"""The guarantee over simulated calibrations whose true error rates are known, and the band beside MAPIE's.

usage: python -m benchmarks.band
"""

import dataclasses
import warnings
from collections.abc import Callable

import numpy as np
import torch
from mapie.risk_control import BinaryClassificationController
from scipy.special import expit, logit, ndtr, ndtri

from pnpscale.band import Band, certify
from pnpscale.band.certificate import certify_classes
from pnpscale.config.band import BandConfig
from pnpscale.tasks.pixel_scores import score_pixels, sum_pixels
from pnpscale.tasks.scores import Sums

EPSILON, DELTA, REPEATS = 0.05, 0.1, 1000
APART = 1.3  # in every simulation a class's logits are normal, with deviation 1, around ±APART
GRID = np.linspace(0.005, 0.995, 199)

Random = np.random.Generator


def cases(random: Random, units: int, each: int = 1, shared: float = 0.0) -> tuple[np.ndarray, ...]:
    """Probabilities, labels and groups. A unit's cases share so much of their variance."""
    groups = np.arange(2 * units).repeat(random.integers(1, each + 1, 2 * units))
    noise = shared**0.5 * random.normal(size=2 * units)[groups] + (1 - shared) ** 0.5 * random.normal(
        size=len(groups)
    )
    return expit(noise + APART * (2 * (groups % 2) - 1)), groups % 2, groups


def independent(random: Random) -> Band:
    return certify(*cases(random, 300)[:2])


def patients(random: Random) -> Band:
    scores, labels, groups = cases(random, 300, 8, 0.8)
    return certify(scores, labels, groups=groups)


def patients_overlooked(random: Random) -> Band:
    return certify(*cases(random, 300, 8, 0.8)[:2])


def unequal_patients(random: Random) -> Band:
    """The harder fifth have eight images each. The true rate is the mean over patients."""
    scores, labels, groups = cases(random, 300)
    hard = np.where(labels, -1, 1) * logit(scores) + APART > ndtri(0.8)
    copies = groups.repeat(1 + 7 * hard)
    return certify(scores[copies], labels[copies], groups=copies)


def ties(random: Random) -> Band:
    """Logits are multiples of a half, and later rounded the unlucky way. Gives the band on unrounded ones."""
    scores, labels, _ = cases(random, 300)
    band = certify(expit(np.round(2 * logit(scores)) / 2), labels)
    lower, upper = np.floor(2 * logit(band.lower) + 1e-5) + 0.5, np.ceil(2 * logit(band.upper) - 1e-5) - 0.5
    return dataclasses.replace(band, lower=expit(lower / 2), upper=expit(upper / 2))


def masks(random: Random) -> Band:
    truth = random.random((300, 8, 8)) < random.uniform(0.05, 0.4, (300, 1, 1))
    logits = 0.8**0.5 * random.normal(size=(300, 1, 1)) + 0.2**0.5 * random.normal(size=truth.shape)
    sums, shifted = Sums({"places": [np.arange(300)]}), torch.from_numpy(logits + APART * (2 * truth - 1))
    sum_pixels(sums, shifted, torch.from_numpy(truth).byte(), with_bins=True)
    scores = score_pixels(sums, np.arange(300), with_bins=True)
    return certify_classes(scores.units, BandConfig(), pixels=True)


def folds(random: Random, features: int, ridge: float) -> Band:
    """Five linear models on the 75 of a class's 100 patients that folds get. The errors are the ensemble's.

    With as many features as training cases and no ridge, least squares is as unstable as it can be.
    """
    labels, held_out = np.arange(150) % 2, np.arange(150) // 2 % 5
    signs, signal = 2 * labels - 1, APART * np.eye(features)[0]
    x = random.normal(size=(150, features)) + signs[:, None] * signal
    weights = [
        np.linalg.solve(x[own].T @ x[own] + ridge * np.eye(features), x[own].T @ signs[own])
        for own in (held_out != fold for fold in range(5))
    ]
    band = certify(expit((x * np.array(weights)[held_out]).sum(1)), labels)
    assert band.certified
    mean = np.mean(weights, 0)
    centre, spread = mean @ signal, np.linalg.norm(mean)
    lower, upper = (logit(band.lower) - centre) / spread, (logit(band.upper) + centre) / spread
    return dataclasses.replace(band, lower=expit(lower + APART), upper=expit(upper - APART))


def stable_folds(random: Random) -> Band:
    return folds(random, 100, 200)


def unstable_folds(random: Random) -> Band:
    return folds(random, 120, 1e-3)


def true_errors(lower: float, upper: float) -> tuple[float, float]:
    return ndtr(-APART - logit(upper)), ndtr(logit(lower) - APART)


def true_undecided(lower: float, upper: float) -> float:
    return max(
        np.mean([ndtr(logit(upper) - centre) - ndtr(logit(lower) - centre) for centre in (-APART, APART)]), 0
    )


def mapie(scores: np.ndarray, labels: np.ndarray, method: str) -> tuple[float, float]:
    """Each side at δ/2, with the grid ordered from safe to bold, as a fixed sequence needs."""

    def valid(risk: str, level: float, grid: np.ndarray) -> np.ndarray:
        controller = BinaryClassificationController(
            lambda own: np.column_stack([1 - own, own]),
            risk,
            level,
            1 - DELTA / 2,
            list_predict_params=grid,
            fwer_method=method,
        )
        with warnings.catch_warnings(action="ignore"):
            return controller.calibrate(scores, labels).valid_predict_params

    return max(valid("recall", 1 - EPSILON, GRID), default=0), min(
        valid("fpr", EPSILON, GRID[::-1]), default=1
    )


def failures(simulate: Callable[[Random], Band]) -> float:
    random = np.random.default_rng(0)
    bands = (simulate(random) for _ in range(REPEATS))
    return np.mean([max(true_errors(band.lower, band.upper)) > EPSILON for band in bands])


def main() -> None:
    kinds = independent, ties, patients, unequal_patients, masks, stable_folds, unstable_folds
    for simulate in (*kinds, patients_overlooked):
        print(f"{simulate.__name__}: the guarantee fails in {failures(simulate):.1%}", flush=True)
    print(
        "| Cases per class | Ours | MAPIE, Holm | MAPIE, fixed sequence | Ours wider |\n" + "| --- " * 5 + "|"
    )
    for units in (100, 300, 3000):
        random, shares = np.random.default_rng(units), []
        for _ in range(100):
            scores, labels, _ = cases(random, units)
            band = certify(scores, labels)
            theirs = (mapie(scores, labels, method) for method in ("bonferroni_holm", "fixed_sequence"))
            shares.append([true_undecided(*edges) for edges in ((band.lower, band.upper), *theirs)])
        wider = sum(ours > min(theirs) for ours, *theirs in shares)
        print(
            f"| {units} | "
            + " | ".join(f"{share:.1%}" for share in np.mean(shares, 0))
            + f" | {wider} of 100 |",
            flush=True,
        )


if __name__ == "__main__":
    main()
