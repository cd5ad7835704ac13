"""`model.json`: all that predicting needs besides the weights. Reading it does not import torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from upath import UPath

from pnpscale.band import Band
from pnpscale.data.dataset import Preprocessing
from pnpscale.errors import Damaged
from pnpscale.model.architecture import Architecture
from pnpscale.storage import read_manifest

FORMAT = 3


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    preprocessing: Preprocessing
    band: Band | None  # a pretrained model has none
    provenance: dict[str, Any]


def read_description(folder: UPath) -> Description:
    manifest = find_manifest(folder)[1]
    with intact(folder):
        return Description(
            Architecture.from_json(manifest["architecture"]),
            Preprocessing.from_json(manifest["preprocessing"]),
            manifest["band"] and Band(**manifest["band"]),
            manifest["provenance"],
        )


def find_manifest(folder: UPath) -> tuple[UPath, dict[str, Any]]:
    """`folder` is a bundle, or the run that holds one."""
    if (folder / "model" / "model.json").exists():
        folder = folder / "model"
    return folder, read_manifest(folder / "model.json", "a finished run or its model", FORMAT)


@contextlib.contextmanager
def intact(folder: UPath) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise Damaged(f"The model in {folder} is damaged ({error}). Copy it again from its run.") from None
