"""Classification and segmentation losses. Each is per sample, so ranks can share one denominator."""

from torch import Tensor
from torch.nn import functional

from pnpscale.data.dataset import Label


class Supervised:
    def __init__(self, prior_shift: float) -> None:
        """`prior_shift` is how far repeating a rare class has moved the log-odds of P in training.

        The loss allows for it, so the model's probabilities fit the data as it came.
        """
        self._prior_shift = prior_shift

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._prior_shift:
            logits = logits.float() + self._prior_shift * (labels != Label.AMBIGUOUS)
        return sample_losses(logits, labels)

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
