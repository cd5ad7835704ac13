import pytest
import torch

from pnpscale.engine.optimizer import ShardOptimizer


def flat_optimizer(matrix):
    """With three entries for AdamW ahead of the matrix."""
    flat = torch.nn.Parameter(torch.cat([torch.ones(3), matrix.flatten()]))
    optimizer = ShardOptimizer([flat], 0.05, torch.float32)
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.state[flat] = {
        "step": torch.tensor(0.0),
        "exp_avg": torch.zeros_like(flat),
        "exp_avg_sq": torch.zeros_like(flat),
    }
    optimizer.use_muon(flat, {"matrix": matrix.shape}, {"matrix": (0, flat[3:])})
    return flat, optimizer


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (16, 16)])
def test_a_matrix_moves_as_under_torchs_muon(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    flat, ours = flat_optimizer(start)
    whole = torch.nn.Parameter(start.clone())
    theirs = torch.optim.Muon([whole], 0.01, 0.05, 0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        flat.grad = torch.randn_like(flat) / 100
        whole.grad = flat.grad[3:].view(shape).clone()
        ours.step()
        theirs.step()
    assert (flat[3:].view(shape) - whole).norm() < 0.03 * (whole - start).norm()  # torch's works in bf16


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_a_gradient_without_a_direction_leaves_only_the_decay(value):
    flat, optimizer = flat_optimizer(torch.ones(4, 5))
    flat.grad = torch.full_like(flat, 1.0 if value else 0.0)
    flat.grad[5] = value
    optimizer.step()
    assert flat.tolist() == pytest.approx([1 - 0.01 * 0.05] * 23)
