"""How well the label can be told from 8×8 thumbnails, in which no lesion is visible."""

import numpy as np
from PIL import Image

from pnpscale.decode.labels import Label
from pnpscale.evaluation.linear_probe import linear_auc
from pnpscale.packing.items import Findings, Item
from pnpscale.system.spool import Place, Spool
from pnpscale.system.storage import is_local
from pnpscale.system.workers import Workers

SUSPICIOUS_AUC = 0.95
_MOST_IMAGES, _LEAST_PER_CLASS = 10_000, 5


def probe_shortcut(items: list[Item], workers: Workers, findings: Findings) -> float | None:
    """The AUC of a logistic regression from train on test, or on val if test is too small."""
    chosen = [_some(items, split) for split in ("train", "test", "val")]
    places = [item.pixels for own in chosen for item in own]
    tiny = b"".join(workers.map(_thumbnail, places, "Probing", 1024, not is_local(workers.folder)))
    features = np.split(np.frombuffer(tiny, np.uint8).reshape(-1, 192), np.cumsum(list(map(len, chosen[:2]))))
    (train, train_labels), *held_out = (
        (rows.astype(float), np.array([item.label for item in own], np.int64))
        for rows, own in zip(features, chosen, strict=True)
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


def _some(items: list[Item], split: str) -> list[Item]:
    members = [item for item in items if item.split == split and item.label in (Label.NOT_P, Label.P)]
    return [members[place] for place in np.random.default_rng(0).permutation(len(members))[:_MOST_IMAGES]]


def _thumbnail(spool: Spool, place: Place | None) -> bytes:
    return (
        Image.fromarray(spool.read(place).squeeze())
        .resize((8, 8), Image.Resampling.BOX)
        .convert("RGB")
        .tobytes()
    )
