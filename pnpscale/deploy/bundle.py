"""The saved model: `weights.safetensors`, and `model.json` with everything else that predicting needs."""

import dataclasses
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from upath import UPath

from pnpscale.band.shift import Reference
from pnpscale.deploy.description import FORMAT, Description, intact, read_arrays, read_description, read_known
from pnpscale.deploy.known_cases import KnownCases
from pnpscale.inputs.combined import Inputs
from pnpscale.model.architecture import Architecture
from pnpscale.model.familiarity import Familiarity
from pnpscale.model.memory import scoring_bytes
from pnpscale.model.operator import Ensemble, Operator, blank
from pnpscale.model.safeguards import Safeguards
from pnpscale.system.devices import CPU, choose_device, gpu_memory
from pnpscale.system.errors import UserError
from pnpscale.system.storage import write_manifest, write_whole
from pnpscale.tasks.base import Answering
from pnpscale.tasks.scorers import Scorer

CPU_PIXELS, GPU_PIXELS, MOST_CASES = 2**18, 2**25, 512  # in a batch. A CPU is fastest within its cache.
GPU_SHARE = 0.25  # of its memory, since other programs may be using it
FILES = ("model.json", "weights.safetensors")


@dataclass(frozen=True)
class Bundle:
    description: Description
    model: Operator
    each_question: list[Safeguards]
    known: list[KnownCases]
    inputs: Inputs

    @property
    def safeguards(self) -> Safeguards:
        """Of the first question."""
        return self.each_question[0]

    @property
    def task(self) -> Answering:
        return cast(Answering, self.description.architecture.task)

    @cached_property
    def scorer(self) -> Scorer:
        return self.task.scorer(self.model, self.inputs)

    @property
    def cost(self) -> int:
        """Of one case, in pixels."""
        return sum(each.cost for each in self.inputs) + 1

    @property
    def batch_size(self) -> int:
        cost, device = self.cost, self.model.device
        if self.inputs[0].any_shape:
            return 1
        if device == CPU:
            return min(max(CPU_PIXELS // cost, 1), MOST_CASES)
        room = (
            GPU_SHARE
            * gpu_memory(device)
            / scoring_bytes(self.model.architecture, self.inputs.preprocessing.shape)
        )
        return min(max(min(int(room), GPU_PIXELS // cost), 1), MOST_CASES)


def save_bundle(
    folder: UPath,
    description: Description,
    weights: dict[str, Tensor],
    safeguards: Sequence[Safeguards] = (),
    known: Sequence[KnownCases] = (),
) -> None:
    arrays = weights | {f"known.{at}": cases.bits for at, cases in enumerate(known)}
    parts: dict[str, Any] = {"familiarity": safeguards[0].familiarity} if safeguards else {}
    parts |= {f"reference{at or ''}": each.reference for at, each in enumerate(safeguards)}
    for name, part in parts.items():
        arrays |= {f"{name}.{field}": array for field, array in (vars(part) if part else {}).items()}
    if safeguards:
        first, *others = (each.band for each in safeguards)
        description = dataclasses.replace(description, band=first, other_bands=others)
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
    arrays, inputs = read_arrays(folder), Inputs(description.preprocessing)
    with intact(folder):
        known = read_known(folder, arrays)
        familiarity, _ = (_take(arrays, name) for name in ("familiarity", "known"))
        if familiarity:  # before format 4 there was one distance, and no axis for them
            familiarity["whitening"] = familiarity["whitening"].reshape(
                -1, *familiarity["whitening"].shape[-2:]
            )
        safeguards, familiar = [], Familiarity(**as_tensors(familiarity)) if familiarity else None
        for at, band in enumerate([description.band, *description.other_bands]):
            reference = _take(arrays, f"reference{at or ''}")
            safeguards.append(Safeguards(band, familiar, Reference(**reference) if reference else None))
        for each in inputs:
            each.use(as_tensors(_take(arrays, f"frozen.{each.kind}")), place)
        others = [
            operator_of(description.architecture.with_groups(groups), _take(arrays, f"member{at}"))
            for at, groups in enumerate(description.other_members, 1)
        ]
        model = operator_of(description.architecture, arrays)
    return Bundle(
        description, (Ensemble([model, *others]) if others else model).to(place), safeguards, known, inputs
    )


def operator_of(architecture: Architecture, arrays: dict[str, np.ndarray]) -> Operator:
    # A backbone may compute tensors that are not saved, so it needs storage from the start.
    model = Operator(architecture) if architecture.backbone else blank(architecture)
    model.load_state_dict(as_tensors(arrays), assign=True)
    return model


def weights_of(members: list[dict[str, Tensor]], inputs: Inputs) -> dict[str, Tensor]:
    """As a bundle names them."""
    parts = {f"member{at}." * bool(at): own for at, own in enumerate(members)}
    parts |= {f"frozen.{each.kind}.": each.module.state_dict() for each in inputs if each.module}
    return {prefix + name: tensor.cpu() for prefix, own in parts.items() for name, tensor in own.items()}


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _take(arrays: dict[str, np.ndarray], part: str) -> dict[str, np.ndarray]:
    names = [name for name in arrays if name.startswith(f"{part}.")]
    return {name.removeprefix(f"{part}."): arrays.pop(name) for name in names}
