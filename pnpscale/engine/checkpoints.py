"""Snapshots spread over the ranks' memory, and the same in storage: safetensors and JSON."""

import contextlib
import dataclasses
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor
from upath import UPath

from pnpscale.engine.assembly import Fragment, assembled
from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import parameter_shapes
from pnpscale.model.snapshot import Snapshot, roles
from pnpscale.system import ranks
from pnpscale.system.errors import Damaged, UserError
from pnpscale.system.storage import read_manifest, write_manifest, write_whole
from pnpscale.tasks import architecture_from_json

FORMAT = 4
FOLDERS = "step-" + "[0-9]" * 9
MANIFEST = "snapshot.json"
PART_BYTES = 32 * 2**20  # bounds the extra memory that writing or reading a part takes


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


class Saver:
    """Writes checkpoints in the background, one at a time. Each counts once its manifest exists."""

    def __init__(self, folder: UPath, keep: int) -> None:
        self._folder, self._keep, self._thread = folder, keep, ThreadPoolExecutor(1)
        self._writing: Future[Any] | None = None
        self.latest: UPath | None = None  # the newest that rank 0 has completed
        self._manifest: dict[str, Any] | None = None  # until all ranks have written their parts

    def begin(self, snapshot: SpreadSnapshot, state: dict[str, Any]) -> None:
        """The checkpoint of step `state["best"]["step"]` is kept however old it is."""
        self.wait()
        architecture = dataclasses.asdict(snapshot.architecture)
        self._manifest = {"step": snapshot.step, "architecture": architecture, "state": state}
        self._writing = self._thread.submit(
            _write_parts, self._path(snapshot.step), snapshot.held, ranks.rank()
        )

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def advance(self) -> None:
        """Go on from the parts to the manifest, or from that to rest. Waits for a rank that is `busy`."""
        if self._writing is None:
            return
        parts, manifest = ranks.gather(self._writing.result()), self._manifest
        self._writing = self._manifest = None
        if manifest:
            manifest["parts"] = {name: part for written in parts for name, part in written.items()}
            self._writing = self._thread.submit(self._commit, manifest, ranks.rank())

    def wait(self) -> None:
        while self._writing:
            self.advance()

    def close(self) -> None:
        self._thread.shutdown()

    def _commit(self, manifest: dict[str, Any], rank: int) -> None:
        if rank:
            return
        step, best = manifest["step"], manifest["state"].get("best")
        write_manifest(self._path(step) / MANIFEST, FORMAT, manifest)
        self.latest = self._path(step)
        # A later one is damaged, or the run would have resumed from it.
        kept = [path.name for path in complete(self._folder) if _step(path) <= step][-self._keep :]
        for old in list(self._folder.glob(FOLDERS)):
            if _step(old) < step and old.name not in kept and not (best and _step(old) == best["step"]):
                (old / MANIFEST).unlink(missing_ok=True)
                with contextlib.suppress(FileNotFoundError):  # an object store has no empty folders
                    old.fs.rm(old.path, recursive=True)

    def load(self, step: int) -> SpreadSnapshot:
        self.wait()
        return _load(self._path(step))[0]

    def _path(self, step: int) -> UPath:
        return self._folder / f"step-{step:09d}"


def _write_parts(target: UPath, held: dict[str, Tensor], rank: int) -> dict[str, Any]:
    batches: list[dict[str, Tensor]] = [{}]
    for key, tensor in held.items():
        if sum(other.nbytes for other in batches[-1].values()) >= PART_BYTES:
            batches.append({})
        batches[-1][key] = tensor
    parts = {}
    for number, tensors in enumerate(batches):
        name, content = f"part-{rank:04d}-{number:04d}.safetensors", safetensors.torch.save(tensors)
        write_whole(target / name, content)
        parts[name] = {"crc32": zlib.crc32(content), "tensors": list(tensors)}
    return parts


def latest(folder: UPath) -> tuple[SpreadSnapshot, dict[str, Any], list[str]] | None:
    """The newest sound checkpoint, its state, and what is wrong with each newer one."""
    found = complete(folder)
    ranks.require_agreement([path.name for path in found], f"the checkpoints in {folder}")
    faults: list[str] = []
    for checkpoint in reversed(found):
        try:
            loaded, fault = _load(checkpoint), ""
        except Damaged as error:
            loaded, fault = None, str(error)
        if not (fault := max(ranks.gather(fault))) and loaded:
            return *loaded, faults
        faults.append(fault)
    if faults:
        raise UserError("\n".join([*faults, f"No sound checkpoint is left. Remove {folder} to start again."]))
    return None


def _load(checkpoint: UPath) -> tuple[SpreadSnapshot, dict[str, Any]]:
    manifest = read_manifest(checkpoint / MANIFEST, "a checkpoint", FORMAT)
    architecture = architecture_from_json(manifest["architecture"])
    mine = {key for key, owner in _owners(architecture).items() if owner == ranks.rank()}
    held: dict[str, Tensor] = {}
    for name, part in manifest["parts"].items():
        if wanted := mine.intersection(part["tensors"]):
            path = checkpoint / name
            content = path.read_bytes() if path.exists() else b""
            if zlib.crc32(content) != part["crc32"]:
                raise Damaged(f"{path} is missing or damaged.")
            tensors = safetensors.torch.load(content)
            held |= {key: tensors[key] for key in wanted}
    return _served(architecture, manifest["step"], held), manifest["state"]


def complete(folder: UPath) -> list[UPath]:
    return sorted((manifest.parent for manifest in folder.glob(f"{FOLDERS}/{MANIFEST}")), key=_step)


def _step(checkpoint: UPath) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _owners(architecture: Architecture) -> dict[str, int]:
    owners, loads = {}, [0] * ranks.count()
    for name, shape in parameter_shapes(architecture).items():
        for role in roles(architecture):
            owners[f"{name}/{role}"] = owner = loads.index(min(loads))
            loads[owner] += shape.numel()
    return owners


def _served(architecture: Architecture, step: int, held: dict[str, Tensor]) -> SpreadSnapshot:
    def fragment(name: str, role: str) -> Fragment:
        return (0, held[key]) if (key := f"{name}/{role}") in held else None

    return SpreadSnapshot(architecture, step, assembled(parameter_shapes(architecture), fragment), held)
