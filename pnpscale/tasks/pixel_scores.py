"""The scores of masks' pixels, summed over the ranks into what metrics and the band need."""

import numpy as np
import torch
from torch import Tensor

from pnpscale.band.certificate import ClassScores
from pnpscale.decode.labels import Label
from pnpscale.objectives.supervised import mask_losses
from pnpscale.system import ranks
from pnpscale.tasks.scores import Answers, Scores

CLASSES = (Label.NOT_P, Label.P)
# Pixels are too many to keep, so they are counted in bins of their logit.
BINS, BIN_WIDTH = 4096, 1 / 128
# For the band each mask keeps, per class, the bins at which these shares of its pixels would be errors.
ERROR_SHARES = np.append(0, np.geomspace(1e-4, 1, 200))


def score_pixels(
    outputs: Answers, labels: np.ndarray, groups: np.ndarray, with_bins: bool, joint: bool = False
) -> Scores:
    """Dice and IoU are means over images, at 0.5. An empty mask scores 1 if nothing is found, else 0."""
    sums = torch.zeros(3, dtype=torch.float64)
    histogram = torch.zeros(len(CLASSES), BINS, dtype=torch.float64)
    sizes = torch.zeros(len(labels), len(CLASSES), dtype=torch.int64)
    quantiles = torch.zeros(*sizes.shape, (len(ERROR_SHARES) - 1) * with_bins, dtype=torch.int32)
    for numbers, logits, masks in outputs:
        logits, masks = logits[: len(numbers)].flatten(1), masks[: len(numbers)].flatten(1)
        truth, found = masks == Label.P, (logits >= 0) & (masks <= Label.P)
        overlap, union = (truth & found).count_nonzero(1), (truth | found).count_nonzero(1)
        dice, iou = (2 * overlap / (union + overlap)).nan_to_num(1), (overlap / union).nan_to_num(1)
        sums += torch.stack([mask_losses(logits, masks), dice, iou]).double().sum(1).cpu()
        if with_bins:
            counts = _binned(logits, masks).cpu()
            histogram += counts.sum(0)
            sizes[numbers], quantiles[numbers] = counts.sum(2), _quantiles(counts)
    loss, mean_dice, mean_iou = (ranks.total(sums) / max(len(labels), 1)).tolist()
    metrics: dict[str, float | None] = {"loss": loss, "dice": mean_dice, "iou": mean_iou}
    if not with_bins:
        return Scores(metrics, loss, (), ())
    # Each bin is scored at its less favourable edge, so that binning never flatters the band.
    edges = torch.sigmoid((torch.arange(BINS + 1).double() - BINS // 2) * BIN_WIDTH).numpy()
    scores = np.append(np.nextafter(edges[1:-1], 0), 1), np.append(0, edges[1:-1])
    pixels, counted, bins = (ranks.total(each).numpy() for each in (histogram, sizes, quantiles))
    cases = tuple(ClassScores(scores[label], pixels[label], np.zeros(BINS, int), 1) for label in CLASSES)
    wholes = counted.sum(1, keepdims=True).repeat(2, 1) if joint else counted
    units = tuple(
        _by_patient(scores[label][bins[:, label]], counted[:, label], wholes[:, label], groups)
        for label in CLASSES
    )
    return Scores(metrics, loss, cases, units)


def _binned(logits: Tensor, masks: Tensor) -> Tensor:
    """Masks × classes × bins."""
    places = ((logits / BIN_WIDTH).floor_() + BINS // 2).clamp_(0, BINS - 1).long().flatten(1)
    places = places.add_(masks.flatten(1), alpha=BINS)
    counts = places.new_zeros(len(places), len(Label) * BINS)
    counts.scatter_add_(1, places, places.new_ones(()).expand_as(places))
    return counts.unflatten(1, (-1, BINS))[:, : len(CLASSES)]


def _quantiles(counts: Tensor) -> Tensor:
    """From the end at which errors lie: the top for not-P, and the bottom for P."""
    ahead = torch.stack([counts[:, 0].flip(1), counts[:, 1]], 1).cumsum(2)
    pixels = (ahead[..., -1:] * torch.from_numpy(ERROR_SHARES[:-1])).long()
    found = torch.searchsorted(ahead, pixels, right=True, out_int32=True).clamp_max(BINS - 1)
    return torch.stack([BINS - 1 - found[:, 0], found[:, 1]], 1)


def _by_patient(scores: np.ndarray, parts: np.ndarray, wholes: np.ndarray, groups: np.ndarray) -> ClassScores:
    """`scores` has a row of quantiles for each mask, in which the class is `parts` of `wholes` pixels."""
    counted = wholes > 0
    masks = ClassScores.of(parts[counted] / wholes[counted], groups[counted])
    weights = (masks.weights * masks.scores)[:, None] * np.diff(ERROR_SHARES)
    return ClassScores(
        scores[counted].ravel(), weights.ravel(), masks.members.repeat(scores.shape[1]), masks.units
    )
