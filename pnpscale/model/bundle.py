"""The saved model: `weights.safetensors`, and `model.json` with everything else that predicting needs."""

import dataclasses
import zlib
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor
from upath import UPath

from pnpscale.band import Band
from pnpscale.devices import choose_device
from pnpscale.errors import UserError
from pnpscale.model.description import FORMAT, Description, find_manifest, intact, read_description
from pnpscale.model.familiarity import Familiarity
from pnpscale.model.operator import Operator, blank
from pnpscale.storage import write_manifest, write_whole

FAMILIARITY = ("familiarity.centre", "familiarity.whitening")  # format 1 has neither


@dataclass(frozen=True)
class Bundle:
    description: Description
    model: Operator
    familiarity: Familiarity | None
    band: Band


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
    place = choose_device(device)
    description = read_description(folder)
    if not description.band:
        raise UserError(
            f"{folder} is only pretrained, and answers nothing yet. Run train with init={folder}."
        )
    weights, architecture = read_weights(folder), description.architecture
    # A backbone may compute tensors that are not saved, so it needs storage from the start.
    model = Operator(architecture) if architecture.backbone else blank(architecture)
    familiarity = Familiarity(*map(weights.pop, FAMILIARITY)) if FAMILIARITY[0] in weights else None
    with intact(folder):
        model.load_state_dict(weights, assign=True)
    return Bundle(description, model.to(place), familiarity, description.band)


def read_weights(folder: UPath) -> dict[str, Tensor]:
    folder, manifest = find_manifest(folder)
    with intact(folder):
        content = (folder / "weights.safetensors").read_bytes()
        if zlib.crc32(content) != manifest["weights_crc32"]:
            raise ValueError("weights.safetensors is not the file that was saved")
        return safetensors.torch.load(content)
