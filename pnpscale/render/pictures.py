"""Small pictures of cases, as data URLs."""

import base64
import io

import numpy as np
from PIL import Image
from scipy.ndimage import binary_erosion

SIDE = 192
COLOURS = {"not-P": (0, 114, 178), "undecided": (240, 200, 40), "P": (213, 60, 0)}


def data_url(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=88, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def case_picture(
    pixels: np.ndarray, truth: np.ndarray | None = None, decisions: np.ndarray | None = None
) -> str:
    """An image on the 0-1 scale. A mask's decisions (0, 1, 2) tint it, and its true P is outlined."""
    picture = _enlarged(np.broadcast_to(pixels * 255, (*pixels.shape[:2], 3)), Image.Resampling.BICUBIC)
    if truth is not None and decisions is not None:
        tint = np.array(list(COLOURS.values()))[_enlarged(decisions, Image.Resampling.NEAREST)]
        inside = _enlarged(truth, Image.Resampling.NEAREST) > 0
        outline = inside & ~binary_erosion(inside)
        picture = np.where(outline[..., None], 255, 0.65 * picture + 0.35 * tint)
    return data_url(picture)


def evidence_picture(pixels: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """An image on the 0-1 scale, tinted where it speaks for P and for not-P. Under a logit that is faint."""
    strength = 0.7 * np.abs(evidence)[..., None] / max(np.abs(evidence).max(), 1)
    tint = np.where(evidence[..., None] > 0, COLOURS["P"], COLOURS["not-P"])
    return ((1 - strength) * 255 * pixels.mean(2, keepdims=True) + strength * tint).astype(np.uint8)


def _enlarged(array: np.ndarray, method: Image.Resampling) -> np.ndarray:
    return np.asarray(Image.fromarray(array.astype(np.uint8)).resize((SIDE, SIDE), method))
