"""A model's outputs on a split, summed over the ranks into what metrics and the band need."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from pnpscale import ranks
from pnpscale.band.certificate import ClassScores, class_scores
from pnpscale.band.metrics import auc
from pnpscale.data.dataset import Label
from pnpscale.objectives.supervised import sample_losses

CLASSES = (Label.NOT_P, Label.P)
# Pixels are too many to keep, so they are counted in bins of their logit.
BINS, BIN_WIDTH = 4096, 1 / 128

Classes = tuple[ClassScores, ...]  # negatives, positives
Answers = Iterable[tuple[np.ndarray, Tensor, Tensor]]  # sample numbers, logits, labels


@dataclass(frozen=True)
class Scores:
    """`cases` weighs each image or pixel alike, `units` each independent unit."""

    metrics: dict[str, float | None]
    watched_loss: float  # what SEN goes by
    cases: Classes
    units: Classes


def score_images(outputs: Answers, labels: np.ndarray, groups: np.ndarray, joint: bool = False) -> Scores:
    mine = torch.zeros(len(labels), dtype=torch.float64)
    for numbers, batch_logits, _ in outputs:
        mine[numbers] = batch_logits[: len(numbers)].double().cpu()
    logits, truth = ranks.total(mine), torch.from_numpy(labels.copy())
    probabilities = logits.sigmoid().numpy()
    # At a full learning rate all logits drift together. That hides plateaus, and the band undoes it.
    loss = partial(_mean_loss, logits, truth)
    centred = minimize_scalar(loss, bounds=(-10, 10), method="bounded").fun
    cases = class_scores(probabilities, labels, np.arange(len(labels)))
    units = class_scores(probabilities, labels, groups, joint)
    return Scores({"loss": loss(0), "auc": auc(*cases)}, float(centred), cases, units)


def _mean_loss(logits: Tensor, labels: Tensor, shift: float) -> float:
    return sample_losses(logits + shift, labels).mean().item()


def score_pixels(
    outputs: Answers, labels: np.ndarray, groups: np.ndarray, with_bins: bool, joint: bool = False
) -> Scores:
    """Dice and IoU are means over images, at 0.5. An empty mask scores 1 if nothing is found, else 0."""
    has_class = np.stack([labels != Label.IGNORE, labels != Label.IGNORE if joint else labels == Label.P])
    images = [ClassScores.of(np.zeros(members.sum()), groups[members]) for members in has_class]
    image_weights = np.zeros(has_class.shape)
    image_weights[has_class] = np.concatenate([side.weights for side in images])
    sums = torch.zeros(3, dtype=torch.float64)
    bins = torch.zeros(2, len(CLASSES), BINS, dtype=torch.float64)
    for numbers, logits, masks in outputs:
        logits, masks = logits[: len(numbers)], masks[: len(numbers)]
        truth, found = masks == Label.P, (logits >= 0) & (masks <= Label.P)
        overlap, union = (truth & found).sum((1, 2)), (truth | found).sum((1, 2))
        dice, iou = (2 * overlap / (union + overlap)).nan_to_num(1), (overlap / union).nan_to_num(1)
        sums += torch.stack([sample_losses(logits, masks), dice, iou]).double().sum(1).cpu()
        if with_bins:
            bins += _binned(
                logits, masks, torch.from_numpy(image_weights[:, numbers]).to(logits.device), joint
            ).cpu()
    loss, mean_dice, mean_iou = (ranks.total(sums) / len(labels)).tolist()
    # Each bin is scored at its less favourable edge, so that binning never flatters the band.
    edges = torch.sigmoid((torch.arange(BINS + 1).double() - BINS // 2) * BIN_WIDTH).numpy()
    scores = np.append(np.nextafter(edges[1:-1], 0), 1), np.append(0, edges[1:-1])
    cases, units = (
        tuple(ClassScores(scores[label], weights[label], images[label].units) for label in CLASSES)
        for weights in ranks.total(bins).numpy()
    )
    return Scores({"loss": loss, "dice": mean_dice, "iou": mean_iou}, loss, cases, units)


def _binned(logits: Tensor, masks: Tensor, image_weights: Tensor, joint: bool) -> Tensor:
    places = ((logits / BIN_WIDTH).floor_() + BINS // 2).clamp_(0, BINS - 1).long().flatten(1)
    places = places.add_(masks.flatten(1), alpha=BINS)
    counts = places.new_zeros(len(places), len(Label) * BINS).scatter_add_(
        1, places, places.new_ones(()).expand_as(places)
    )
    counts = counts.unflatten(1, (-1, BINS))[:, : len(CLASSES)].transpose(0, 1).double()
    shares = counts / counts.sum((0, 2) if joint else 2, keepdim=True).clamp_min(1) * image_weights[..., None]
    return torch.stack([counts.sum(1), shares.sum(1)])
