"""The saved model: `weights.safetensors`, and `model.json` with everything else that predicting needs."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from upath import UPath

from pnpscale.band import Band
from pnpscale.data.dataset import Preprocessing
from pnpscale.errors import Damaged, UserError
from pnpscale.model.architecture import Architecture
from pnpscale.model.familiarity import Familiarity
from pnpscale.model.operator import Operator, blank
from pnpscale.storage import read_manifest, write_manifest, write_whole

FORMAT = 2
FAMILIARITY = ("familiarity.centre", "familiarity.whitening")  # format 1 has neither


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    preprocessing: Preprocessing
    band: Band
    provenance: dict[str, Any]


@dataclass(frozen=True)
class Bundle:
    folder: UPath
    description: Description
    model: Operator
    familiarity: Familiarity | None


def save_bundle(
    folder: UPath, description: Description, weights: dict[str, Tensor], familiarity: Familiarity | None
) -> None:
    if familiarity:
        weights = weights | dict(zip(FAMILIARITY, dataclasses.astuple(familiarity), strict=True))
    content = safetensors.torch.save(weights)
    write_whole(folder / "weights.safetensors", content)
    manifest = dataclasses.asdict(description) | {"weights_crc32": zlib.crc32(content)}
    write_manifest(folder / "model.json", FORMAT, manifest)


def load_bundle(folder: UPath, device: str = "cpu") -> Bundle:
    """`folder` is the bundle, or the run that holds it."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda was asked for, but there is no GPU. Set device=cpu.")
    if (folder / "model" / "model.json").exists():
        folder = folder / "model"
    manifest = read_manifest(folder / "model.json", "a model saved by pnpscale.train", FORMAT)
    try:
        content = (folder / "weights.safetensors").read_bytes()
        if zlib.crc32(content) != manifest["weights_crc32"]:
            raise ValueError("weights.safetensors is not the file that was saved")
        description = Description(
            Architecture(**manifest["architecture"]),
            Preprocessing(**manifest["preprocessing"]),
            Band(**manifest["band"]),
            manifest["provenance"],
        )
        weights, model = safetensors.torch.load(content), blank(description.architecture)
        familiarity = Familiarity(*map(weights.pop, FAMILIARITY)) if FAMILIARITY[0] in weights else None
        model.load_state_dict(weights, assign=True)
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise Damaged(f"The model in {folder} is damaged ({error}). Copy it again from its run.") from None
    return Bundle(folder, description, model.to(device), familiarity)
