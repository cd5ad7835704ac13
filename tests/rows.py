"""Tables whose answer is known by construction."""

import csv

import numpy as np
from PIL import Image

from pnpscale.config.cli import parse
from pnpscale.config.pack import PackConfig
from pnpscale.packing.pack import pack

FILLER = "the a patient was seen today and again with no new signs of pain in left right side".split()  # noqa: SIM905


def pack_table(source, out, *keys):
    return pack(parse("pack", PackConfig, [f"source={source}", f"out={out}", "workers=1", *keys]))


def write_table(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def note(random, word):
    return " ".join(random.permutation([*random.choice(FILLER, random.integers(3, 9)), word]))


def draw(path, random, is_ring):
    """A ring or a cross, somewhere in noise."""
    y, x = np.mgrid[:16, :16] - random.uniform(6, 10, (2, 1, 1))
    shape = (
        abs(np.hypot(x, y) - 4) < 1 if is_ring else (np.minimum(abs(x), abs(y)) < 1) & (np.hypot(x, y) < 5)
    )
    path.parent.mkdir(exist_ok=True)
    Image.fromarray((140 * shape + random.uniform(0, 110, shape.shape)).astype(np.uint8)).save(path)
    return f"{path.parent.name}/{path.name}"


def clinic(count=120, seed=0):
    """P depends on the dose and the site."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        dose, site = round(random.normal(5, 2), 2), random.choice(["North", "South", "East"])
        ill = dose + 2 * (site == "North") + random.normal() > 5.5
        fields = {
            "Dose": dose if number % 11 else "",
            "Weight": round(random.normal(1500, 300), 1),
            "Site": site,
        }
        rows.append(
            {
                "Record ID": f"r{seed or ''}{'-' * bool(seed)}{number}",
                **fields,
                "Note": note(random, "so, ok"),
                "Outcome": "ill" if ill else "well",
            }
        )
    return rows
