"""Snapshots spread over the ranks' memory, and the same in storage: safetensors and JSON."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor
from upath import UPath

from pnpscale import ranks
from pnpscale.engine.assembly import Fragment, assembled
from pnpscale.errors import UserError
from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import parameter_shapes
from pnpscale.model.snapshot import ROLES, Snapshot
from pnpscale.storage import read_manifest, write_json, write_whole

FORMAT = 1
MANIFEST = "snapshot.json"
PART_BYTES = 32 * 2**20  # bounds the extra memory that writing or reading a part takes
KEPT = 2


@dataclass(frozen=True)
class SpreadSnapshot(Snapshot):
    held: dict[str, Tensor]  # this rank's share, keyed as in the files


def spread(snapshot: Snapshot) -> SpreadSnapshot:
    """A copy that outlives the engine. Tensors pass one at a time, and each stays on one rank's CPU."""
    held = {}
    for key, owner in _owners(snapshot.architecture).items():
        tensor = snapshot.read(*key.split("/"))
        if owner == ranks.rank():
            held[key] = tensor.to("cpu", copy=True)
    return _served(snapshot.architecture, snapshot.step, held)


def commit(folder: UPath, snapshot: SpreadSnapshot, state: dict[str, Any]) -> None:
    """Write a checkpoint, which counts once its manifest exists, and then remove the old ones."""
    target = folder / f"step-{snapshot.step:09d}"
    batches: list[dict[str, Tensor]] = [{}]
    for key, tensor in snapshot.held.items():
        if sum(held.nbytes for held in batches[-1].values()) >= PART_BYTES:
            batches.append({})
        batches[-1][key] = tensor
    parts = {}
    for number, tensors in enumerate(batches):
        name, content = f"part-{ranks.rank():04d}-{number:04d}.safetensors", safetensors.torch.save(tensors)
        write_whole(target / name, content)
        parts[name] = {"crc32": zlib.crc32(content), "tensors": list(tensors)}
    parts = {name: part for written in ranks.gather(parts) for name, part in written.items()}
    if ranks.rank() == 0:
        manifest = {"step": snapshot.step, "architecture": dataclasses.asdict(snapshot.architecture)}
        write_json(target / MANIFEST, {"format": FORMAT, **manifest, "state": state, "parts": parts})
        for old in _complete(folder)[:-KEPT]:
            (old / MANIFEST).unlink()
            old.fs.rm(old.path, recursive=True)


def latest(folder: UPath) -> tuple[SpreadSnapshot, dict[str, Any]] | None:
    found = _complete(folder)
    ranks.require_agreement([path.name for path in found], f"the checkpoints in {folder}")
    return load(found[-1]) if found else None


def load(checkpoint: UPath) -> tuple[SpreadSnapshot, dict[str, Any]]:
    manifest = read_manifest(checkpoint / MANIFEST, "a checkpoint", FORMAT)
    architecture = Architecture(**manifest["architecture"])
    mine = {key for key, owner in _owners(architecture).items() if owner == ranks.rank()}
    held: dict[str, Tensor] = {}
    for name, part in manifest["parts"].items():
        if wanted := mine.intersection(part["tensors"]):
            path = checkpoint / name
            content = path.read_bytes() if path.exists() else b""
            if zlib.crc32(content) != part["crc32"]:
                raise UserError(
                    f"{path} is missing or damaged. Remove its folder to resume from the one before."
                )
            tensors = safetensors.torch.load(content)
            held |= {key: tensors[key] for key in wanted}
    return _served(architecture, manifest["step"], held), manifest["state"]


def _complete(folder: UPath) -> list[UPath]:
    return sorted(
        (manifest.parent for manifest in folder.glob(f"step-*/{MANIFEST}")), key=lambda path: path.name
    )


def _owners(architecture: Architecture) -> dict[str, int]:
    owners, loads = {}, [0] * ranks.count()
    for name, shape in parameter_shapes(architecture).items():
        for role in ROLES:
            owners[f"{name}/{role}"] = owner = loads.index(min(loads))
            loads[owner] += shape.numel()
    return owners


def _served(architecture: Architecture, step: int, held: dict[str, Tensor]) -> SpreadSnapshot:
    def fragment(name: str, role: str) -> Fragment:
        return (0, held[key]) if (key := f"{name}/{role}") in held else None

    return SpreadSnapshot(architecture, step, assembled(architecture, fragment), held)
