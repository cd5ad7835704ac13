"""Classification and segmentation losses. Each is per sample, so ranks can share one denominator."""

import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.config.train import LossConfig
from pnpscale.data.dataset import Label


class Supervised:
    """Cross-entropy, in which the two classes of a classification can be given the same total weight."""

    def __init__(self, config: LossConfig, shares: list[float]) -> None:
        """`shares` are the parts of the training samples that hold not-P and P."""
        self._weights = [sum(shares) / 2 / share for share in shares] if config.balance else None

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = sample_losses(logits, labels)
        if self._weights is None or logits.ndim > 1:  # Dice balances a mask
            return losses
        negative, positive = self._weights
        return losses * torch.where(
            labels == Label.NOT_P, negative, torch.where(labels == Label.P, positive, 1)
        )

    def end_step(self, batch_size: int) -> None:
        """Called on all ranks after each optimizer step."""

    @property
    def state(self) -> dict[str, list[float]]:
        """What a checkpoint must keep."""
        return {}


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
