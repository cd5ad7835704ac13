"""What users hand to a model, to named cases."""

import dataclasses
import os
import posixpath
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from upath import UPath

from pnpscale.data.row_encoding import RowEncoding
from pnpscale.decode.cells import is_missing, kind_of, read_cells
from pnpscale.decode.files import SourceFile, is_image, is_litter, list_files
from pnpscale.decode.image_names import ImageFinder
from pnpscale.decode.images import is_picture
from pnpscale.decode.tables import (
    TABLE_SUFFIXES,
    Table,
    column_key,
    distinct_keys,
    read_blocks,
    table_of,
    tables_among,
)
from pnpscale.inputs.base import Case
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.storage import Location, locate

Given = Location | SourceFile | np.ndarray | Image.Image | Mapping[str, Any]
PATHS = str | os.PathLike | UPath


def image_cases(inputs: Any) -> Iterator[Case]:
    if isinstance(inputs, np.ndarray):
        single = inputs.ndim < 3 or (inputs.ndim == 3 and inputs.shape[2] <= 4)
    else:
        single = isinstance(inputs, PATHS) or not isinstance(inputs, Iterable)
    for position, item in enumerate([inputs] if single else inputs):
        if isinstance(item, SourceFile):
            yield Case(item.name, item)
        elif isinstance(item, PATHS) and str(item).lower().endswith(TABLE_SUFFIXES):
            yield from _under(str(item), _listed_images(str(item)))
        elif isinstance(item, PATHS):
            images, others = images_among(list_files(str(item), with_litter=True), str(item))
            if others := [file for file in others if not is_litter(file.name)]:
                warnings.warn(passed_over(others), stacklevel=2)
            yield from _under(str(item), (Case(file.name, file) for file in images))
        else:
            yield Case(str(position), _pixels(item))


def images_among(files: list[SourceFile], source: str) -> tuple[list[SourceFile], list[SourceFile]]:
    """The files that get a row, by their names or their content, and the others."""

    def gets_a_row(file: SourceFile) -> bool:
        if is_litter(file.name) or file.name.lower().endswith((".json", ".xml", *TABLE_SUFFIXES)):
            return False
        try:
            return is_image(file) or is_picture(file.read(132))
        except UserError:  # its row will say why it cannot be read
            return True

    images = dict.fromkeys(filter(gets_a_row, files))
    if not images:
        raise UserError(f"{source} holds no PNG, JPEG, TIFF, BMP or DICOM images.")
    return list(images), [file for file in files if file not in images]


def passed_over(files: list[SourceFile]) -> str:
    return (
        f"{len(files):,} files hold no case, and were passed over: {short_list(file.name for file in files)}."
    )


def _under(source: str, cases: Iterable[Case]) -> Iterator[Case]:
    is_one_file = locate(source).is_file() and not source.lower().endswith(".zip")
    root = posixpath.dirname(source) if is_one_file else source
    return (dataclasses.replace(case, full_name=posixpath.join(root, case.source)) for case in cases)


def row_cases(inputs: Any, encoding: RowEncoding, decimal: str | None) -> Iterator[Case]:
    """From tables, a data frame or mappings. A model of one text alone also takes a list of texts."""
    if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):
        _refuse_repeated(inputs.columns, encoding)
        inputs = inputs.to_dict("records")
    one_text = list(encoding.columns.values()) == ["text"]
    items: list[Any] = [inputs] if isinstance(inputs, PATHS | Mapping) else list(inputs)

    names_files = isinstance(inputs, str) and inputs.lower().endswith((*TABLE_SUFFIXES, ".zip", "/"))
    if one_text and not names_files:
        items = [{encoding.texts[0]: item} if isinstance(item, str) else item for item in items]
    if all(isinstance(item, PATHS) for item in items):
        for item in items:
            yield from _under(str(item), _from_files(str(item), encoding, decimal))
    elif all(isinstance(item, Mapping) for item in items):
        yield from _from_mappings(items, encoding, decimal)
    else:
        raise UserError(
            f"This model takes tables, or mappings with the keys {short_list(encoding.columns, 30)}."
        )


def _from_files(source: str, encoding: RowEncoding, decimal: str | None) -> Iterator[Case]:
    files = list_files(source)
    if not (tables := tables_among(files)):
        raise UserError(
            f"{source} holds no table. "
            f"This model takes one with the columns {short_list(encoding.columns, 30)}."
        )
    for file in tables:
        yield from _from_table(
            partial(read_blocks, file, encoding.columns), ImageFinder(file, files), encoding, decimal
        )


def _listed_images(source: str) -> Iterator[Case]:
    """For a model of images alone, from a table with one column that names them."""
    files = list_files(source)
    blocks = partial(read_blocks, files[0], ())
    table = next(blocks())
    named = [name for name, cells in table.columns.items() if kind_of(cells[:1000]) == "image"]
    if len(named) != 1:
        raise UserError(
            f"This model takes images, so exactly one column of {table.name} must name image files."
        )
    for case in _from_table(
        blocks, ImageFinder(files[0], files), RowEncoding([], [], "", 0, 0, named[0]), None
    ):
        yield case if case.image or case.fault else Case(case.source, None, fault="it names no image")


def _from_table(
    blocks: Callable[[], Iterable[Table]], finder: ImageFinder, encoding: RowEncoding, decimal: str | None
) -> Iterator[Case]:
    for table, row, cells, fault in read_cells(blocks, encoding.columns, decimal, encoding.decimal):
        image, unfound = finder.find(
            table.columns[encoding.image_column][row] if encoding.image_column else ""
        )
        yield Case(table.source(row), image, cells, fault or unfound, _id(table, row, encoding))


def _from_mappings(
    rows: list[Mapping[Any, Any]], encoding: RowEncoding, decimal: str | None
) -> Iterator[Case]:
    for header in set(map(tuple, rows)):
        _refuse_repeated(header, encoding)
    keyed = [{column_key(str(key)): value for key, value in row.items()} for row in rows]
    names, images = dict.fromkeys(name for row in keyed for name in row), []
    for row in keyed:
        in_memory = isinstance(row.get(encoding.image_column or ""), np.ndarray | Image.Image)
        images.append(_pixels(row.pop(encoding.image_column or "")) if in_memory else None)
    table = table_of("The input", {name: [row.get(name) for row in keyed] for name in names})
    for _, at, cells, fault in read_cells([table].copy, encoding.columns, decimal):
        image: SourceFile | np.ndarray | None = images[at]
        if encoding.image_column and not is_missing(name := table.columns[encoding.image_column][at]):
            if (path := locate(name)).is_file():
                image = SourceFile.at(path, name)
            else:
                fault = f"there is no image '{name}'"
        yield Case(str(at), image, cells, fault, _id(table, at, encoding))


def _refuse_repeated(header: Iterable[Any], encoding: RowEncoding) -> None:
    """Of two columns with one name, a mapping would keep the last."""
    distinct_keys("The input", (name for name in header if column_key(str(name)) in encoding.columns))


def _id(table: Table, row: int, encoding: RowEncoding) -> str | None:
    name = encoding.id_column or ""
    return table.columns[name][row] if name in table.columns else None


def _pixels(item: Any) -> np.ndarray:
    if not isinstance(item, Image.Image):
        return np.asarray(item)
    picture = ImageOps.exif_transpose(item)
    return np.asarray(picture if picture.mode[0] in "IF" else picture.convert("RGB"))
