"""A MedMNIST `.npz` file: `train_images`, `train_labels`, and the same for other splits."""

import io
import zipfile
import zlib

import numpy as np

from pnpscale.decode.files import SourceFile
from pnpscale.decode.pixels import VOLUME
from pnpscale.packing.items import Item, split_named
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.storage import is_local


def read_medmnist(file: SourceFile) -> list[tuple[Item, dict[str, str]]]:
    """Each image with its labels, in columns named from 0 if it has several."""
    on_disk = file.member is None and is_local(file.path)
    try:
        with np.load(file.path.path if on_disk else io.BytesIO(file.read()), allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file.name} cannot be read as an .npz file of numbers: {error}") from None
    parts = [key.removesuffix("_images") for key in arrays if key.endswith("_images")]
    if not parts:
        raise UserError(f"{file.name} holds {short_list(arrays, 10)}, and not MedMNIST's train_images.")
    rows = []
    for part in parts:
        images, labels = arrays[f"{part}_images"], arrays.get(f"{part}_labels", np.empty(0))
        if images.ndim > 3 and images.shape[3] > 4:
            raise UserError(f"{file.name}: {VOLUME}.")
        if len(labels) != len(images):
            raise UserError(f"{file.name} has {len(images)} {part}_images but {len(labels)} {part}_labels.")
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            cells = [str(value) for value in np.ravel(label).tolist()]
            columns = ["label"] if len(cells) == 1 else map(str, range(len(cells)))
            item = Item(f"{part}_images/{number}", image, split=split_named(part))
            rows.append((item, dict(zip(columns, cells, strict=True))))
    return rows
