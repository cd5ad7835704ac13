import numpy as np
import pytest
import torch

from pnpscale.model.snapshot import first_snapshot
from pnpscale.sen.utility import measure_utilities
from pnpscale.system import ranks
from tests.harness import architecture, model_of, objective, random_batch

pytestmark = pytest.mark.slow


def planted(task):
    """In the first layer, group 0 sees the P channel, 1 sees the not-P channel, and 2 is dead."""
    model = model_of(first_snapshot(architecture(task, channels=2, k_start=3), 0))
    labels = torch.arange(12).byte() % 2
    if task == "segment":
        labels = (torch.arange(20) < 8).byte().expand(12, 20, 20)
    field = labels.float().reshape(12, *(labels.shape[1:] or (1, 1)), 1).expand(12, 20, 20, 1)
    images = torch.cat([field, 1 - field], 3) * (1 + random_batch(model.architecture, 12)["images"].abs())
    with torch.no_grad():
        model.down0.weight.zero_()
        model.down0.weight[0:3, 1, 1, 0] = 1
        model.down0.weight[3:6, 1, 1, 1] = 50  # its scale must not matter
        model.down0.gate[2] = 0
    return model, images, labels


def measure(task, lambda_bg=0.5):
    model, images, labels = planted(task)
    mine = slice(ranks.rank(), None, ranks.count())
    parts = zip(images[mine].split(4), labels[mine].split(4), strict=True)
    return measure_utilities(
        model,
        ({"images": each, "labels": own} for each, own in parts),
        lambda_bg,
        objective(model.architecture).loss,
    )


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_planted_groups_are_told_apart_on_any_number_of_ranks(one_rank, two_ranks, task):
    alone, (first, second) = one_rank.run(measure, task)[0], two_ranks.run(measure, task)
    stem = alone["down0"]
    assert stem.active.tolist() == [True, True, False]
    assert stem.implies_p.tolist() == [True, False, False]
    assert stem.semantic[0] > 1 > stem.semantic[2] == 0 > stem.semantic[1] > -stem.semantic[0]
    assert one_rank.run(measure, task, 0.0)[0]["down0"].semantic[1] == 0
    for name, layer in alone.items():
        np.testing.assert_array_equal(first[name].semantic, second[name].semantic)
        np.testing.assert_allclose(first[name].semantic, layer.semantic, atol=1e-4)
        np.testing.assert_allclose(first[name].gradient, layer.gradient, atol=1e-3)


def test_gradient_utility_is_each_samples_gate_gradient(one_rank):
    model, images, labels = planted("classify")
    losses = objective(model.architecture).losses(model({"images": images}).logits[:, 0], labels)
    gradients = torch.stack(
        [torch.autograd.grad(loss, model.gmlp0.gate, retain_graph=True)[0] for loss in losses]
    )
    expected = gradients.abs().mean(0)
    measured = one_rank.run(measure, "classify")[0]["gmlp0"].gradient
    np.testing.assert_allclose(measured, expected / expected.mean(), rtol=1e-3)


def test_a_layer_of_one_group_is_important_though_a_normalisation_follows():
    model = model_of(first_snapshot(architecture("classify", k_start=1), 0))
    batch = random_batch(model.architecture, 12) | {"labels": torch.arange(12).byte() % 2}
    importance = {
        name: each.importance[0]
        for name, each in measure_utilities(model, [batch], 0.5, objective(model.architecture).loss).items()
    }
    assert "refine0" not in importance
    assert importance["down0"] > 0.01 * importance["down1"]
