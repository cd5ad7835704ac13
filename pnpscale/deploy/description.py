"""Reading the files of a saved model, in any of its formats."""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import safetensors.numpy
from upath import UPath

from pnpscale.band import Band
from pnpscale.data.dataset import Preprocessing
from pnpscale.deploy.known_cases import ALL_USES, KnownCases
from pnpscale.model.architecture import Architecture
from pnpscale.system.errors import Damaged
from pnpscale.system.storage import read_manifest
from pnpscale.tasks import architecture_from_json
from pnpscale.tasks.base import Task

FORMAT = 4


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    preprocessing: Preprocessing
    band: Band | None  # a pretrained model has none
    provenance: dict[str, Any]
    other_members: list[dict[str, list[int]]] = field(default_factory=list)  # of an ensemble: their groups
    questions: list[str] = field(default_factory=list)  # if there are several
    other_bands: list[Band] = field(default_factory=list)  # of those after the first


def read_description(folder: UPath) -> Description:
    manifest = find_manifest(folder)[1]
    with intact(folder):
        # Before format 4 a band did not name its unit. It counted patients wherever there were any.
        architecture = architecture_from_json(manifest["architecture"])
        unit = "pixels" if cast(Task, architecture.task).pixels else "patients"
        return Description(
            architecture,
            Preprocessing.from_json(manifest["preprocessing"]),
            manifest["band"] and Band(**{"unit": unit} | manifest["band"]),
            manifest["provenance"],
            manifest.get("other_members", []),
            manifest.get("questions", []),
            [Band(**band) for band in manifest.get("other_bands", [])],
        )


def read_arrays(folder: UPath) -> dict[str, np.ndarray]:
    """The weights, and the arrays of the model's safeguards."""
    folder, manifest = find_manifest(folder)
    with intact(folder):
        content = (folder / "weights.safetensors").read_bytes()
        if zlib.crc32(content) != manifest["weights_crc32"]:
            raise ValueError("weights.safetensors is not the file that was saved")
        return safetensors.numpy.load(content)


def read_known(folder: UPath, arrays: dict[str, np.ndarray] | None = None) -> list[KnownCases]:
    manifest = find_manifest(folder)[1]
    if "known" in manifest:
        arrays = arrays or read_arrays(folder)
        return [KnownCases(**each, bits=arrays[f"known.{at}"]) for at, each in enumerate(manifest["known"])]
    # Before format 4 a model knew only its packs.
    provenance = manifest["provenance"]
    known = [KnownCases(use, provenance["data"], [use]) for use in ALL_USES if manifest["band"]]
    return known + [KnownCases("calibration", **each) for each in [provenance.get("calibrated_on")] if each]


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
