import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pnpscale.data.dataset import Preprocessing
from pnpscale.inputs.combined import Inputs
from pnpscale.model.snapshot import first_snapshot
from pnpscale.system.devices import CPU
from pnpscale.tasks.scorers import TiledScorer
from tests.harness import architecture, model_of, part, random_batch


@pytest.mark.parametrize(
    ("task", "size", "channels"), [("classify", 28, 1), ("segment", 33, 3), ("segment", 8, 1)]
)
def test_stated_flops_and_parameters_are_what_torch_counts(task, size, channels):
    shape = architecture(task, size, channels, rule="none", k_max=3)
    model, batch = model_of(first_snapshot(shape, 0)), random_batch(shape, 2)
    with FlopCounterMode(display=False) as counter:
        logits = model(batch).logits
        logits.sum().backward()
    assert logits.shape == batch["labels"][:, None].shape
    assert counter.get_total_flops() == 2 * shape.training_flops
    assert sum(parameter.numel() for parameter in model.parameters()) == shape.parameters


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_a_sample_scores_the_same_in_any_batch(task):
    model = model_of(first_snapshot(architecture(task), 0))
    batch = random_batch(model.architecture, 5)
    torch.testing.assert_close(
        model(part(batch, slice(2, 3))).logits, model(batch).logits[2:3], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("shape", [[21, 21], [40, 20], [57, 33]])
def test_tiles_overlap_and_put_each_pixel_back_in_its_place(shape):
    def identity(tile, _):
        return tile["images"].movedim(3, 1), *[tile["images"].mean((1, 2))] * 3

    identity.device, identity.dtype = CPU, torch.float32
    scorer = TiledScorer(identity, Inputs(Preprocessing(shape, 1, [0.0], [1.0])), [20, 20])
    images = torch.rand(2, *shape, 1)
    torch.testing.assert_close(scorer({"images": images}).logits, images.movedim(3, 1))
    rows = torch.arange(shape[0])[None, :, None, None].expand(1, *shape, 1)
    starts = torch.stack([tile["images"].min() for tile in scorer.pieces({"images": rows})])
    assert starts.diff().max() <= 15


def test_an_image_need_not_be_square_and_a_head_may_answer_several_questions():
    shape = architecture("segment", [20, 37])
    shape = dataclasses.replace(shape, task=dataclasses.replace(shape.task, questions=3))
    assert model_of(first_snapshot(shape, 0))(random_batch(shape, 2)).logits.shape == (2, 3, 20, 37)


def test_the_norm_that_is_compiled_is_the_same_norm():
    torch.manual_seed(0)
    unit = model_of(first_snapshot(architecture(k_start=3), 0)).units["down0"]
    for parameter in (unit.scale, unit.bias):
        parameter.data.normal_()
    x = 3 * torch.randn(2, 5, 7, len(unit.scale)) + 2
    torch.testing.assert_close(unit._by_moments(x), unit._by_kernel(x), atol=1e-5, rtol=0)
