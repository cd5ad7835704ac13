"""A MedMNIST `.npz` file: `train_images`, `train_labels`, and the same for other splits."""

import shutil
import zipfile
import zlib

import numpy as np

from pnpscale.decode.files import SourceFile, scratch_file
from pnpscale.packing.items import Item, split_named
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError


def read_medmnist(file: SourceFile) -> list[tuple[Item, dict[str, str]]]:
    """Each image with its labels, in columns named from 0 if it has several."""
    try:
        with file.opened() as content, zipfile.ZipFile(content) as archive:
            arrays = {name.removesuffix(".npy"): _on_disk(archive, name) for name in archive.namelist()}
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file.name} cannot be read as an .npz file of numbers: {error}") from None
    parts = [key.removesuffix("_images") for key in arrays if key.endswith("_images")]
    if not parts:
        raise UserError(f"{file.name} holds {short_list(arrays, 10)}, and not MedMNIST's train_images.")
    rows = []
    for part in parts:
        images, labels = arrays[f"{part}_images"], arrays.get(f"{part}_labels", np.empty(0))
        if len(labels) != len(images):
            raise UserError(f"{file.name} has {len(images)} {part}_images but {len(labels)} {part}_labels.")
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            cells = [str(value) for value in np.ravel(label).tolist()]
            columns = ["label"] if len(cells) == 1 else map(str, range(len(cells)))
            item = Item(f"{part}_images/{number}", image, split=split_named(part))
            rows.append((item, dict(zip(columns, cells, strict=True))))
    return rows


def _on_disk(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member, (copy := scratch_file(".npy")).open("wb") as file:
        shutil.copyfileobj(member, file)
    return np.asarray(np.load(copy, mmap_mode="r", allow_pickle=False))
