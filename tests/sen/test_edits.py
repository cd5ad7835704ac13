import numpy as np
import pytest
import torch

from pnpscale.model.operator import parameter_shapes
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.model.units import unit_type
from pnpscale.sen.edits import Edit, edited, edited_architecture
from pnpscale.sen.utility import silenced
from tests.harness import ROLES, architecture, model_of, random_batch, tensors


def random_edits(shape, random, count):
    """`count` plans, each of which prunes or grows about half of the layers."""
    plans, ids = [], iter(range(100, 10_000))
    for _ in range(count):
        plan = []
        for name, layer in shape.layers.items():
            present, choice = shape.groups.get(name, []), random.integers(4)
            if choice == 0:
                plan.append(Edit(name, "grow", [next(ids) for _ in range(random.integers(1, 3))], ""))
            elif choice == 1 and (most := len(present) - (not layer.residual)):
                plan.append(
                    Edit(name, "prune", random.permutation(present)[: random.integers(most) + 1].tolist(), "")
                )
        plans.append(plan)
        shape = edited_architecture(shape, plan)
    return plans


def trained_looking(shape, seed):
    """No tensor is at its starting value, so a misplaced slice shows."""
    torch.manual_seed(seed)
    start = first_snapshot(shape, seed)
    values = {(n, r): t + 0.05 * torch.rand_like(t) for r in ROLES for n, t in tensors(start, r).items()}
    return Snapshot(shape, 9, lambda name, role: values[name, role])


def by_group(snapshot):
    parts = {}
    for name, ids in snapshot.architecture.groups.items():
        for tensor, axis in unit_type(snapshot.architecture.layers[name]).group_axes.items():
            for role in ROLES:
                chunks = snapshot.read(f"{name}.{tensor}", role).chunk(len(ids), axis)
                parts |= {
                    (name, group, tensor, role): chunk for group, chunk in zip(ids, chunks, strict=True)
                }
    return parts


@pytest.mark.parametrize("task", ["classify", "segment"])
@pytest.mark.parametrize("seed", range(5))
def test_any_edits_keep_survivors_and_change_the_output_only_by_what_was_pruned(task, seed):
    shape = architecture(task, k_start=3)
    batch = random_batch(shape, 3)
    for plan in random_edits(shape, np.random.default_rng(seed), 4):
        before = trained_looking(shape, seed)
        after = edited(before, plan, seed)
        shape = after.architecture
        for role in ROLES:
            assert {name: tensor.shape for name, tensor in tensors(after, role).items()} == parameter_shapes(
                shape
            )
        old, new = by_group(before), by_group(after)
        grown, pruned = (
            {(e.layer, g) for e in plan if e.action == a for g in e.groups} for a in ("grow", "prune")
        )
        assert {key[:2] for key in new} == {key[:2] for key in old} - pruned | grown
        assert all(torch.equal(new[key], old[key]) for key in new.keys() & old.keys())
        model = model_of(before)
        with silenced(model, {edit.layer: edit.groups for edit in plan if edit.action == "prune"}):
            torch.testing.assert_close(model_of(after)(batch).logits, model(batch).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_growth_leaves_the_output_unchanged_and_the_new_groups_can_learn(task):
    before = trained_looking(architecture(task), 0)
    batch = random_batch(before.architecture, 3)
    model = model_of(edited(before, [Edit(name, "grow", [50], "") for name in before.architecture.layers], 0))
    assert model.architecture.groups.keys() > before.architecture.groups.keys()  # depth grew too
    torch.testing.assert_close(model(batch).logits, model_of(before)(batch).logits, atol=1e-5, rtol=0)
    model(batch).logits.sum().backward()
    assert all(unit.output.grad[:, -1].any() for unit in model.units.values())


@pytest.mark.parametrize("edit", [Edit("down0", "prune", [0, 1], ""), Edit("head", "grow", [0], "")])
def test_an_edit_that_would_break_a_layer_is_refused(edit):
    with pytest.raises(ValueError, match=edit.layer):
        edited_architecture(architecture(), [edit])
