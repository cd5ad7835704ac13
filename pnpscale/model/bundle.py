"""The saved model: `weights.safetensors`, and `model.json` with everything else that predicting needs."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor
from upath import UPath

from pnpscale.band import Band
from pnpscale.data.dataset import Preprocessing
from pnpscale.errors import UserError
from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import Operator, blank
from pnpscale.storage import read_manifest, write_json, write_whole

FORMAT = 1


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    preprocessing: Preprocessing
    band: Band
    provenance: dict[str, Any]


def save_bundle(folder: UPath, description: Description, weights: dict[str, Tensor]) -> None:
    content = safetensors.torch.save(weights)
    write_whole(folder / "weights.safetensors", content)
    manifest = {"format": FORMAT, **dataclasses.asdict(description), "weights_crc32": zlib.crc32(content)}
    write_json(folder / "model.json", manifest)


def load_bundle(folder: UPath) -> tuple[Description, Operator]:
    """`folder` is the bundle, or the run that holds it."""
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
        model = blank(description.architecture)
        model.load_state_dict(safetensors.torch.load(content), assign=True)
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again from its run.") from None
    return description, model
