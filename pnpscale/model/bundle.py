"""The saved model: `weights.safetensors`, and `model.json` with everything else that predicting needs."""

import dataclasses
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from upath import UPath

from pnpscale.band import Band
from pnpscale.band.shift import Reference
from pnpscale.devices import choose_device
from pnpscale.errors import UserError
from pnpscale.model.description import FORMAT, Description, intact, read_arrays, read_description, read_known
from pnpscale.model.familiarity import Familiarity
from pnpscale.model.known_cases import KnownCases
from pnpscale.model.operator import Operator, blank
from pnpscale.storage import write_manifest, write_whole

FILES = ("model.json", "weights.safetensors")


@dataclass(frozen=True)
class Safeguards:
    """What decides whether a score becomes an answer."""

    band: Band
    familiarity: Familiarity | None = None  # format 1 has none
    reference: Reference | None = None  # formats before 4 have none

    def unfamiliar(self, traits: Tensor) -> Tensor:
        return (self.familiarity.strangeness(traits) if self.familiarity else traits[:, 0] * 0) > 1


@dataclass(frozen=True)
class Bundle:
    description: Description
    model: Operator
    safeguards: Safeguards
    known: list[KnownCases]


def save_bundle(
    folder: UPath,
    description: Description,
    weights: dict[str, Tensor],
    safeguards: Safeguards | None = None,
    known: Sequence[KnownCases] = (),
) -> None:
    arrays = weights | {f"known.{at}": cases.bits for at, cases in enumerate(known)}
    for name in ("familiarity", "reference"):
        if part := getattr(safeguards, name, None):
            arrays |= {f"{name}.{field}": array for field, array in vars(part).items()}
    content = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    write_whole(folder / "weights.safetensors", content)
    listed = [{key: value for key, value in vars(cases).items() if key != "bits"} for cases in known]
    manifest = dataclasses.asdict(description) | {"known": listed, "weights_crc32": zlib.crc32(content)}
    write_manifest(folder / "model.json", FORMAT, manifest)


def load_bundle(folder: UPath, device: str = "cpu") -> Bundle:
    place = choose_device(device)
    description = read_description(folder)
    if not description.band:
        raise UserError(
            f"{folder} is only pretrained, and answers nothing yet. Run train with init={folder}."
        )
    arrays, architecture = read_arrays(folder), description.architecture
    # A backbone may compute tensors that are not saved, so it needs storage from the start.
    model = Operator(architecture) if architecture.backbone else blank(architecture)
    with intact(folder):
        known = read_known(folder, arrays)
        familiarity, reference, _ = (_take(arrays, name) for name in ("familiarity", "reference", "known"))
        if familiarity:  # before format 4 there was one distance, and no axis for them
            familiarity["whitening"] = familiarity["whitening"].reshape(
                -1, *familiarity["whitening"].shape[-2:]
            )
        safeguards = Safeguards(
            description.band,
            Familiarity(**as_tensors(familiarity)) if familiarity else None,
            Reference(**reference) if reference else None,
        )
        model.load_state_dict(as_tensors(arrays), assign=True)
    return Bundle(description, model.to(place), safeguards, known)


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _take(arrays: dict[str, np.ndarray], part: str) -> dict[str, np.ndarray]:
    names = [name for name in arrays if name.startswith(f"{part}.")]
    return {name.removeprefix(f"{part}."): arrays.pop(name) for name in names}
