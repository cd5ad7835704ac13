import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pnpscale.model.snapshot import first_snapshot
from pnpscale.model.tiles import tiled_outputs, windows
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
    assert logits.shape == batch["labels"].shape
    assert counter.get_total_flops() == 2 * shape.training_flops
    assert sum(parameter.numel() for parameter in model.parameters()) == shape.parameters


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_a_sample_scores_the_same_in_any_batch(task):
    model = model_of(first_snapshot(architecture(task), 0))
    batch = random_batch(model.architecture, 5)
    torch.testing.assert_close(
        model(part(batch, slice(2, 3))).logits, model(batch).logits[2:3], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("size", [21, 40, 57])
def test_tiles_overlap_and_put_each_pixel_back_in_its_place(size):
    def identity(tile, _):
        return tile["images"][..., 0], *[tile["images"].mean((1, 2))] * 2

    identity.architecture = architecture("segment", 20)
    images = torch.rand(2, size, size, 1)
    torch.testing.assert_close(tiled_outputs(identity, {"images": images})[0], images[..., 0])
    starts = sorted({rows.start for _, rows, _ in windows(size, 20)})
    assert max(torch.tensor(starts).diff()) <= 15
