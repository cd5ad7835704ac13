"""The digests by which a case is recognised in another pack."""

import hashlib
import json
from collections.abc import Collection

import numpy as np

from pnpscale.data.dataset import Dataset
from pnpscale.data.reader import SplitReader
from pnpscale.decode.cells import Cells


def digest(*parts: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], "little")


def row_key(cells: Cells) -> int:
    return digest(json.dumps(cells, sort_keys=True).encode())


def stored_keys(
    dataset: Dataset, split: str, columns: Collection[str], part: slice = slice(None)
) -> np.ndarray:
    """Of each sample's stored image or, if it has none, of its cells in these columns."""
    reader = SplitReader(dataset, split)
    names = ("image", "row") if dataset.preprocessing.rows else ("image",)
    keys = []
    for image, *row in reader.members(np.arange(len(reader))[part], *names):
        cells = {} if image else json.loads(bytes(row[0]))
        keys.append(
            digest(image) if image else row_key({name: cells[name] for name in cells if name in columns})
        )
    return np.array(keys, np.uint64)
