"""`audit.html`: one self-contained page about what `pack` found."""

import textwrap
from collections import Counter, defaultdict

import numpy as np
from PIL import Image

from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.decode.images import with_channels
from pnpscale.decode.labels import LABEL_NAMES, Label
from pnpscale.packing.duplicates import duplicate_sets, has_conflict
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.scan import Scan
from pnpscale.packing.shortcut import SUSPICIOUS_AUC
from pnpscale.render.pictures import data_url
from pnpscale.render.templates import render
from pnpscale.system.spool import Spool

_TILE, _PER_CLASS, _CLASSES, _SETS, _PER_SET, _ROWS = 112, 16, 12, 30, 6, 200
_OVERLAYS = {Label.P: (255, 64, 32), Label.AMBIGUOUS: (255, 210, 0), Label.IGNORE: (40, 130, 255)}


def audit_page(
    dataset: Dataset,
    found: list[Item],
    packed: list[Item],
    scan: Scan,
    findings: Findings,
    auc: float | None,
    aucs: dict[str, float],
) -> str:
    """`found` also holds the cases that were left out as leaks."""
    kept = set(packed)
    classes = defaultdict(list)
    for place in np.random.default_rng(0).permutation(len(packed)):
        classes[packed[place].label, packed[place].category or ""].append(packed[place])
    sets = sorted(duplicate_sets(found), key=lambda members: (set(members) <= kept, -len(members)))
    conflicts = list(filter(has_conflict, sets))
    shapes = Counter(scan.facts[item].shape for item in packed if item.image is not None)
    rows, filled = dataset.preprocessing.rows, Counter(name for item in packed for name in item.row or ())
    return render(
        "audit.html",
        dataset=dataset,
        findings=findings,
        auc=auc,
        suspicious_auc=SUSPICIOUS_AUC,
        count=len(packed),
        columns=[
            {
                "name": name,
                "kind": kind,
                "missing": 1 - (shapes.total() if kind == "image" else filled[name]) / len(packed),
                "auc": aucs.get(name),
            }
            for name, kind in (rows.columns if rows else {}).items()
        ],
        cells=lambda item: textwrap.shorten(
            "; ".join(map(str, (item.row or {}).values()))[:400], 160, placeholder="…"
        ),
        splits=SPLITS,
        label_names=LABEL_NAMES,
        groups=Counter(split for split, _ in {(item.split, item.group) for item in packed}),
        classes=[
            {
                "label": label,
                "name": name,
                "counts": Counter(item.split for item in members),
                "members": members,
            }
            for (label, name), members in sorted(classes.items())
        ],
        shapes=shapes,
        sides=np.percentile(list(shapes.elements()), [0, 50, 100], axis=0).astype(int) if shapes else None,
        sets=sets,
        conflicts=conflicts,
        kept=kept,
        picture=lambda item: _picture(
            item,
            Spool(scan.workers.folder),
            1 if dataset.preprocessing.volume else dataset.preprocessing.channels,
        ),
        most={
            "per_class": _PER_CLASS,
            "classes": _CLASSES,
            "sets": _SETS,
            "per_set": _PER_SET,
            "rows": _ROWS,
        },
    )


def _picture(item: Item, spool: Spool, channels: int) -> str:
    """The packed pixels under their mask, as a data URL."""
    pixels = with_channels(with_channels(spool.read(item.pixels), channels), 3).astype(np.float32)
    if item.masks:
        mask = spool.read(item.mask)
        for label, colour in _OVERLAYS.items():
            inside = (mask == label).reshape(-1, *pixels.shape[:2]).any(0)
            pixels[inside] = 0.6 * pixels[inside] + 0.4 * np.array(colour)
    return data_url(np.asarray(Image.fromarray(pixels.astype(np.uint8)).resize((_TILE, _TILE))))
