import numpy as np
import pytest
import torch

from pnpscale.band.certificate import certify_classes
from pnpscale.config.band import BandConfig
from pnpscale.decode.labels import Label
from pnpscale.objectives.supervised import entropies, mask_losses
from pnpscale.tasks.pixel_scores import score_pixels, sum_pixels
from pnpscale.tasks.scores import Sums


def pixel_scores(logits, masks, groups):
    sum_pixels(sums := Sums({"places": [np.arange(len(masks))]}), logits, masks, with_bins=True)
    return score_pixels(sums, np.array(groups), with_bins=True)


def test_dice_and_iou_with_empty_masks_and_ignored_pixels():
    masks = torch.tensor([[[0, 0, 0, 0]], [[0, 0, 0, 0]], [[1, 1, 0, 0]], [[1, 3, 3, 0]]], dtype=torch.uint8)
    found = torch.tensor([[[0, 0, 0, 0]], [[1, 0, 0, 0]], [[1, 0, 1, 0]], [[1, 1, 0, 0]]])
    metrics = pixel_scores(found * 2.0 - 1, masks, range(4)).metrics
    assert metrics["dice"] == pytest.approx((1 + 0 + 1 / 2 + 1) / 4)
    assert metrics["iou"] == pytest.approx((1 + 0 + 1 / 3 + 1) / 4)


@pytest.mark.parametrize(("images_per_patient", "certified"), [(1, True), (2, False)])
def test_the_pixel_certificate_counts_patients_not_pixels(images_per_patient, certified):
    torch.manual_seed(0)
    masks = (torch.rand(100, 30, 30) < 0.1).byte()
    logits = torch.randn(100, 30, 30) + 2 * masks - 1
    negatives, positives = pixel_scores(logits, masks, np.arange(100) // images_per_patient).units
    assert negatives.weights.sum() == pytest.approx(100 / images_per_patient)
    band = certify_classes((negatives, positives), BandConfig())
    assert band.certified == certified
    if certified:
        assert 0.012 < (logits.sigmoid()[masks == 0] > band.upper).float().mean() < 0.02


def test_ignored_pixels_give_no_gradient_and_an_empty_mask_a_useful_one():
    masks = torch.zeros(3, 10, 10, dtype=torch.uint8)
    masks[1, 0, 0], masks[1, 5:], masks[2] = Label.P, Label.IGNORE, Label.IGNORE
    logits = torch.full((3, 10, 10), -3.0, requires_grad=True)
    mask_losses(logits, masks).sum().backward()
    assert (logits.grad[0] > 0).all()
    assert not logits.grad[masks == Label.IGNORE].any()
    assert -logits.grad[1, 0, 0] > 10 * logits.grad[1, 0, 1] > 0  # one pixel in fifty is not drowned out


def test_an_ambiguous_case_is_drawn_to_one_half():
    logits = torch.tensor([-1.0, 0.0, 1.0], requires_grad=True)
    entropies(logits, torch.full((3,), Label.AMBIGUOUS)).sum().backward()
    assert logits.grad.sign().tolist() == [-1, 0, 1]
