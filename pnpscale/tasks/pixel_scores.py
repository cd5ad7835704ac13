"""The scores of masks' pixels, summed into what metrics and the band need."""

import numpy as np
import torch
from torch import Tensor

from pnpscale.band.certificate import ClassScores
from pnpscale.decode.labels import Label
from pnpscale.objectives.supervised import losses_from, mask_sums
from pnpscale.tasks.scores import Scores, Sums, slabs

CLASSES = (Label.NOT_P, Label.P)
# Pixels are too many to keep, so they are counted in bins of their logit.
BINS, BIN_WIDTH = 4096, 1 / 128
# For the band each mask keeps, per class, the bins at which these shares of its pixels would be errors.
ERROR_SHARES = np.append(0, np.geomspace(1e-4, 1, 200))


def sum_pixels(sums: Sums, logits: Tensor, masks: Tensor, with_bins: bool) -> None:
    """Dice and IoU are at 0.5. An empty mask scores 1 if nothing is found, else 0."""
    terms, overlap, union, counts = [torch.zeros((), dtype=torch.int64, device=logits.device)] * 4
    for own, labels in slabs(logits, masks):
        truth, found = labels == Label.P, (own >= 0) & (labels <= Label.P)
        overlap, union = overlap + (truth & found).count_nonzero(1), union + (truth | found).count_nonzero(1)
        terms, counts = terms + mask_sums(own, labels), counts + (_binned(own, labels) if with_bins else 0)
    dice, iou = (2 * overlap / (union + overlap)).nan_to_num(1), (overlap / union).nan_to_num(1)
    sums.add(figures=torch.stack([losses_from(terms), dice, iou], 1))
    if with_bins:
        sums.add(sizes=counts.sum(2), quantiles=_quantiles(counts := counts.cpu()))
        sums.total(histogram=counts.sum(0).double().numpy())


def score_pixels(sums: Sums, groups: np.ndarray, with_bins: bool, joint: bool = False) -> Scores:
    """The figures are means over images."""
    loss, mean_dice, mean_iou = (sums.table("figures", 3).sum(0, float) / max(len(groups), 1)).tolist()
    metrics: dict[str, float | None] = {"loss": loss, "dice": mean_dice, "iou": mean_iou}
    if not with_bins:
        return Scores(metrics, loss, (), ())
    # Each bin is scored at its less favourable edge, so that binning never flatters the band.
    edges = torch.sigmoid((torch.arange(BINS + 1).double() - BINS // 2) * BIN_WIDTH).numpy()
    scores = np.append(np.nextafter(edges[1:-1], 0), 1), np.append(0, edges[1:-1])
    pixels = sums.totals.get("histogram", np.zeros((len(CLASSES), BINS)))
    counted, bins = sums.table("sizes", 2), sums.table("quantiles", 2, len(ERROR_SHARES) - 1)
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
