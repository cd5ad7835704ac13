"""How well the label can be told from 8×8 thumbnails, in which no lesion is visible."""

import numpy as np
from PIL import Image

from pnpscale.decode.labels import Label
from pnpscale.evaluation.linear_probe import linear_auc
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.scan import Spool

SUSPICIOUS_AUC = 0.95
_MOST_IMAGES, _LEAST_PER_CLASS = 10_000, 5


def probe_shortcut(items: list[Item], pixels: Spool, findings: Findings) -> float | None:
    """The AUC of a logistic regression from train on test, or on val if test is too small."""
    (train, train_labels), *held_out = (
        _thumbnails(items, split, pixels) for split in ("train", "test", "val")
    )
    usable = [pair for pair in held_out if np.bincount(pair[1], minlength=2).min() >= _LEAST_PER_CLASS]
    if not usable or len(set(train_labels)) < 2:
        return None
    auc = linear_auc(train, train_labels, *usable[0])
    if auc >= SUSPICIOUS_AUC:
        findings.doubt(
            f"Possible shortcut: 8×8 thumbnails alone reach an AUC of {auc:.3f}. The classes may differ in "
            "scanner, site or processing, and then a high score is no evidence of detecting P."
        )
    return auc


def _thumbnails(items: list[Item], split: str, pixels: Spool) -> tuple[np.ndarray, np.ndarray]:
    members = [item for item in items if item.split == split and item.label in (Label.NOT_P, Label.P)]
    chosen = [members[place] for place in np.random.default_rng(0).permutation(len(members))[:_MOST_IMAGES]]
    pictures = (
        Image.fromarray(pixels[item].squeeze()).resize((8, 8), Image.Resampling.BOX) for item in chosen
    )
    features = [np.asarray(picture.convert("RGB")).ravel() for picture in pictures]
    return np.array(features, np.float64), np.array([item.label for item in chosen], np.int64)
