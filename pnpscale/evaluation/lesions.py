"""How well a mask finds separate lesions, and how far its outline strays. Both rest on SciPy."""

from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from pnpscale.band.metrics import proportion

LEAST_COVER = 0.1  # of a lesion, for it to count as found


def lesion_figures(found: np.ndarray, truth: np.ndarray, spacing: np.ndarray) -> list[float]:
    """The true lesions, those that were found, and HD95. That is NaN unless both masks have P."""
    if not truth.any():
        return [0, 0, np.nan]
    (box,) = ndimage.find_objects((found | truth).view(np.uint8))
    found, truth = found[box], truth[box]
    lesions, count = ndimage.label(truth, np.ones([3] * truth.ndim))
    covered = np.bincount(lesions[truth], found[truth])[1:] / np.bincount(lesions[truth])[1:]
    if not found.any():
        return [count, 0, np.nan]
    first, second = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (found, truth))
    distances = KDTree(first).query(second)[0], KDTree(second).query(first)[0]
    return [count, (covered >= LEAST_COVER).sum(), max(np.percentile(own, 95) for own in distances)]


def lesion_metrics(figures: np.ndarray, groups: np.ndarray, unit: str) -> dict[str, Any]:
    """`figures` has a row of `lesion_figures` for each case."""
    count, found, distances = figures.T
    recall, measured = proportion(found, count, groups), distances[~np.isnan(distances)]
    return {
        "count": int(count.sum()),
        "recall": recall and recall.value,
        "recall_interval": recall and recall[1:],
        "hd95_mean": float(measured.mean()) if len(measured) else None,
        "hd95_median": float(np.median(measured)) if len(measured) else None,
        "hd95_cases": len(measured),
        "unit": unit,
    }
