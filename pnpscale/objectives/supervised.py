"""Classification and segmentation losses. Each is per sample, so ranks can share one denominator."""

from torch import Tensor
from torch.nn import functional

from pnpscale.data.dataset import Label


def sample_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """`labels` holds a `Label` for each logit. Ambiguous ones are drawn to 0.5."""
    logits = logits.float()
    counted = (labels != Label.IGNORE).float()
    targets = (labels == Label.P) + 0.5 * (labels == Label.AMBIGUOUS)
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, counted, reduction="none")
    if logits.ndim == 1:
        return entropy
    pixels = counted.sum((1, 2)).clamp_min(1)
    probabilities = logits.sigmoid() * counted
    # Dice weighs a small lesion like a large one. The smoothing gives an empty mask a finite gradient.
    smoothing = 0.001 * pixels
    overlap = 2 * (probabilities * targets).sum((1, 2)) + smoothing
    dice = overlap / ((probabilities + targets).sum((1, 2)) + smoothing)
    return entropy.sum((1, 2)) / pixels + 1 - dice
