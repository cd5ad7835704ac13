"""Classification and segmentation losses. Each is per sample, so ranks can share one denominator."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.data.batches import Batch
from pnpscale.decode.labels import Label
from pnpscale.objectives.objective import Network, Objective

Losses = Callable[[Tensor, Tensor], Tensor]  # logits and their `Label` values, to a loss per case
MARGIN = 0.5  # the cosine from the middle at which the regions of P and not-P begin


class Supervised(Objective):
    def __init__(self, losses: Losses, prior_shift: float = 0.0, regions: float = 0.0) -> None:
        """`prior_shift` is how far repeating a rare class has moved the log-odds of P in training.

        The loss allows for it, so the model's probabilities fit the data as it came.
        """
        self._losses, self._prior_shift, self._regions = losses, prior_shift, regions

    def loss(self, student: Network, batch: Batch, teacher: Network | None = None) -> Tensor:
        outputs = student(batch)
        logits = outputs.logits.flatten(0, 1)  # each question of each case
        loss = self.losses(logits, batch["labels"].reshape_as(logits)).sum() / outputs.logits.shape[1]
        if self._regions:
            return loss + self._regions * region_losses(outputs.features, batch["labels"]).sum()
        return loss

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._prior_shift:
            logits = logits.float() + self._prior_shift * (labels != Label.AMBIGUOUS)
        return self._losses(logits, labels)


def region_losses(features: Tensor, labels: Tensor) -> Tensor:
    """P belongs near one pole, not-P near the other, and an ambiguous case on the equator.

    The axis is fixed, so no statistic of the batch is needed.
    """
    axis = (-1.0) ** torch.arange(features.shape[1], device=features.device)
    height = functional.cosine_similarity(features.float(), axis[None])
    side = (labels == Label.P).float() - (labels == Label.NOT_P).float()
    short = torch.where(labels == Label.AMBIGUOUS, height, (MARGIN - side * height).relu() * side)
    return short.square()


def entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """One for each logit. Ambiguous ones are drawn to 0.5."""
    counted = (labels != Label.IGNORE).float()
    return functional.binary_cross_entropy_with_logits(
        logits.float(), _targets(labels), counted, reduction="none"
    )


def mask_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return losses_from(mask_sums(logits, labels))


def mask_sums(logits: Tensor, labels: Tensor) -> Tensor:
    """Four for each mask, which add up over its parts."""
    logits, labels = logits.float().flatten(1), labels.flatten(1)
    counted, targets = (labels != Label.IGNORE).float(), _targets(labels)
    probabilities = logits.sigmoid() * counted
    terms = entropies(logits, labels), counted, probabilities * targets, probabilities + targets
    return torch.stack([term.sum(1) for term in terms])


def losses_from(sums: Tensor) -> Tensor:
    entropy, pixels, overlap, total = sums
    # Dice weighs a small lesion like a large one. The smoothing gives an empty mask a finite gradient.
    smoothing = 0.001 * (pixels := pixels.clamp_min(1))
    return entropy / pixels + 1 - (2 * overlap + smoothing) / (total + smoothing)


def _targets(labels: Tensor) -> Tensor:
    return (labels == Label.P) + 0.5 * (labels == Label.AMBIGUOUS)
