"""error = floor + scale · size^−exponent, fitted only where the runs show a fall with size."""

from typing import Any

import numpy as np
from scipy import optimize, stats

EXPONENTS = np.geomspace(0.02, 3, 120)
LEAST_SIZES, RESAMPLES = 4, 300


def scaling_law(sizes: np.ndarray, errors: np.ndarray) -> dict[str, Any] | None:
    """With 95% intervals from resampling the runs. Sizes within a fifth of each other count as one."""
    distinct = 1 + (np.diff(np.log(np.sort(sizes))) > 0.2).sum()
    if distinct < LEAST_SIZES or not stats.linregress(np.log(sizes), errors, "less").pvalue < 0.025:
        return None
    relative, grid = sizes / sizes.min(), np.geomspace(1, sizes.max() / sizes.min(), 30)
    draws = np.random.default_rng(0).integers(len(sizes), size=(RESAMPLES, len(sizes)))
    fits = np.array([_fit(relative[rows], errors[rows]) for rows in [slice(None), *draws]])
    curves = fits[:, :1] + fits[:, 1:2] * grid ** -fits[:, 2:]
    floors, _, exponents = np.quantile(fits, [0.025, 0.975], axis=0).T
    band = np.quantile(curves, [0.025, 0.975], axis=0)
    return {
        "floor": [fits[0, 0], *floors],
        "exponent": [fits[0, 2], *exponents],
        "curve": {
            "size": (grid * sizes.min()).tolist(),
            "error": curves[0].tolist(),
            "low": band[0].tolist(),
            "high": band[1].tolist(),
        },
    }


def _fit(sizes: np.ndarray, errors: np.ndarray) -> tuple[float, float, float]:
    fits = [
        optimize.nnls(np.column_stack([np.ones(len(sizes)), sizes**-power]), errors) for power in EXPONENTS
    ]
    best = int(np.argmin([misfit for _, misfit in fits]))
    floor, scale = fits[best][0]
    return floor, scale, EXPONENTS[best]
