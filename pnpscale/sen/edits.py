"""An edit: a pure function from snapshot to snapshot."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pnpscale.model.architecture import Architecture
from pnpscale.model.operator import initial_value, parameter_shapes
from pnpscale.model.snapshot import Snapshot
from pnpscale.model.units import unit_type


@dataclass(frozen=True)
class Edit:
    layer: str
    action: str  # grow, prune or skip
    groups: list[int]
    reason: str


def edited_architecture(architecture: Architecture, edits: Iterable[Edit]) -> Architecture:
    groups = dict(architecture.groups)
    for edit in edits:
        ids = groups.get(edit.layer, [])
        if edit.action == "grow":
            groups[edit.layer] = ids + edit.groups
        elif edit.action == "prune":
            groups[edit.layer] = [group for group in ids if group not in edit.groups]
    for name, ids in groups.items():
        if len(set(ids)) < len(ids) or not (ids or architecture.layers[name].residual):
            raise ValueError(f"An edit would leave {name} with the groups {ids}")
    return architecture.with_groups(groups)


def edited(snapshot: Snapshot, edits: Iterable[Edit], seed: int) -> Snapshot:
    """Surviving groups keep their weights and moments. New ones do not change the output."""
    before, after = snapshot.architecture, edited_architecture(snapshot.architecture, edits)
    shapes = parameter_shapes(after)

    def read(name: str, role: str) -> Tensor:
        layer, _, tensor = name.rpartition(".")
        old_ids, new_ids = before.groups.get(layer, []), after.groups.get(layer, [])
        if old_ids == new_ids:
            return snapshot.read(name, role)
        axis = unit_type(after.layers[layer]).group_axes[tensor]
        blank = torch.zeros(shapes[name]).chunk(len(new_ids), axis)[0]
        old = snapshot.read(name, role).cpu() if old_ids else blank
        kept = dict(zip(old_ids, old.chunk(max(len(old_ids), 1), axis), strict=False))

        def fresh(group: int) -> Tensor:
            if role == "exp_avg_sq":  # with its neighbours' scale and no momentum, a new group starts gently
                return blank + old.double().mean().float()
            if role == "exp_avg" or tensor == "output":
                return blank
            return initial_value(name, blank.shape, seed, group)

        return torch.cat([kept[group] if group in kept else fresh(group) for group in new_ids], axis)

    return Snapshot(after, snapshot.step, read)
