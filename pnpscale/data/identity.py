"""The two digests by which a case is recognised in another pack: of its source, and of what was stored."""

import hashlib
import json
from collections.abc import Collection

import numpy as np

from pnpscale.data.dataset import Dataset
from pnpscale.data.encoding import Cells
from pnpscale.data.items import Item
from pnpscale.data.reader import SplitReader

CONTEXT_ROWS = 12


def digest(*parts: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], "little")


def row_key(cells: Cells) -> int:
    return digest(json.dumps(cells, sort_keys=True).encode())


def source_keys(items: list[Item], pixel_digests: dict[Item, bytes]) -> dict[Item, int]:
    """An image's is the same at any size. Rows can be equal by chance, but not with those above them too."""
    rows = np.array([0 if item in pixel_digests else row_key(item.row or {}) for item in items], "<u8")
    return {
        item: digest(pixel_digests.get(item) or rows[max(at - CONTEXT_ROWS, 0) : at + 1].tobytes())
        for at, item in enumerate(items)
    }


def stored_keys(
    dataset: Dataset, split: str, columns: Collection[str], part: slice = slice(None)
) -> np.ndarray:
    """Of each sample's stored image or, if it has none, of its cells in these columns."""
    reader = SplitReader(dataset, split, False)
    names = ("image", "row") if dataset.preprocessing.rows else ("image",)
    keys = []
    for image, *row in reader.members(np.arange(len(reader))[part], *names):
        cells = {} if image else json.loads(bytes(row[0]))
        keys.append(
            digest(image) if image else row_key({name: cells[name] for name in cells if name in columns})
        )
    return np.array(keys, np.uint64)
