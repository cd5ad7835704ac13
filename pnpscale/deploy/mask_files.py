"""The files that `predict` writes of each mask or map."""

import dataclasses
import io
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image
from upath import UPath

from pnpscale.decode.files import SourceFile, fold, without_suffix
from pnpscale.decode.volume_files import is_volume
from pnpscale.decode.volumes import write_mask
from pnpscale.deploy.predictor import Prediction, Scored
from pnpscale.render.text import folder_name
from pnpscale.system.storage import make_folder

WITHOUT_ARRAYS: dict[str, Any] = dict.fromkeys(("mask", "band_mask", "probabilities", "map", "map_picture"))


def mask_stems(files: list[SourceFile]) -> dict[str, str]:
    """`a.jpg` gets `a.png`. Where `a.jpg` and `a.tif` would then collide, each keeps its whole name."""
    paths = {file.name: str(PurePosixPath(file.name.lstrip("/"))) for file in files}
    stems = {
        file.name: without_suffix(path) if is_volume(file) else str(PurePosixPath(path).with_suffix(""))
        for file in files
        for path in [paths[file.name]]
    }
    uses = Counter(name for source, path in paths.items() for name in {fold(stems[source]), fold(path)})
    return {source: paths[source] if uses[fold(stem)] > 1 else stem for source, stem in stems.items()}


@dataclass(frozen=True)
class MaskWriter:
    out: UPath
    folders: dict[str, str]  # with the field of a prediction for each
    stems: dict[str, str]  # by source

    def for_cases(self, cases: list[Scored]) -> "MaskWriter":
        return dataclasses.replace(
            self, stems={case.source: self.stems[case.source] for case in cases if self.stems}
        )

    def __call__(self, answer: Prediction) -> Prediction:
        """Returns the answer without its arrays."""
        stem = self.stems.get(answer.source) or answer.source.replace(":", "-")  # a row of a table
        for folder, field in self.folders.items():
            if (array := getattr(answer, field)) is not None:
                affine = None if field == "map_picture" else answer.affine
                name = f"{stem}.png" if affine is None else f"{stem}.nii.gz"
                make_folder((target := self.out / folder / folder_name(answer.question or "") / name).parent)
                target.write_bytes(_encoded(array, affine))
        return dataclasses.replace(answer, **WITHOUT_ARRAYS)


def _encoded(mask: np.ndarray, affine: np.ndarray | None) -> bytes:
    if affine is None:
        Image.fromarray(mask).save(picture := io.BytesIO(), "PNG", compress_level=1)
        return picture.getvalue()
    with tempfile.NamedTemporaryFile(suffix=".nii.gz") as file:
        write_mask(file.name, mask, affine)
        return file.read()
