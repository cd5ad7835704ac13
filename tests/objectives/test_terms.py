import pytest
import torch

from pnpscale.decode.labels import Label
from pnpscale.evaluation.geometry import mixing
from pnpscale.evaluation.monitor import effective_rank
from pnpscale.objectives.repulsion import koleo, sigreg
from pnpscale.objectives.supervised import region_losses


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_koleo_is_minus_the_log_distance_to_the_nearest_other_case():
    corners = torch.eye(4)[:, None] * torch.tensor([1, 2, 3, 4])[:, None, None]
    assert koleo(corners).item() == pytest.approx(-torch.tensor(2.0).sqrt().log().item())
    assert koleo(normal(50, 2, 8) + 20) > koleo(normal(50, 2, 8)) + 2


def test_sigreg_is_least_for_a_standard_normal():
    # For samples of the normal itself, the statistic's mean is the integral of (1 − φ²)·φ, or 1.05.
    assert sigreg(0, normal(500, 8, 16)).item() == pytest.approx(1.05, abs=0.15)
    for other in (normal(500, 1, 16) / 2, normal(500, 1, 16) + 1, normal(500, 1, 1).expand(-1, -1, 16)):
        assert sigreg(0, other) > 10


def test_the_three_regions_lie_in_order_along_one_axis():
    labels, features = torch.tensor([*Label]), normal(4, 6).requires_grad_()
    untouched, adam = features[3].tolist(), torch.optim.Adam([features], 0.05)
    for _ in range(200):
        adam.zero_grad()
        region_losses(features, labels).sum().backward()
        adam.step()
    not_p, p, ambiguous, _ = torch.cosine_similarity(features, torch.tensor([[1.0, -1] * 3])).tolist()
    assert not_p < -0.49 < -0.01 < ambiguous < 0.01 < 0.49 < p
    assert features[3].tolist() == untouched


def test_rank_and_overlap_measure_what_they_say():
    assert effective_rank(normal(2000, 5) @ torch.eye(5, 9)) == pytest.approx(5, abs=0.05)
    assert mixing(normal(300, 4), normal(200, 4, seed=1)) > 0.9
    assert mixing(normal(300, 4), normal(200, 4, seed=1) + 9) == 0
