"""Where cases lie in feature space: a 2-D map, and for mixed inputs how far the modalities overlap."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.band.metrics import plain_auc
from pnpscale.decode.labels import Label
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.model.operator import Operator

CASES, NEIGHBOURS = 600, 10


def feature_map(cases: HeldOut, model: Operator, names: np.ndarray) -> dict[str, list[Any]]:
    """The first two principal components of the pooled tokens. `names` has each case's colour."""
    samples = cases.spaced(CASES)
    features = _features(cases, model, samples)
    left, values, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    x, y = functional.pad(left * values, (0, 2))[:, :2].T.tolist()
    return {"x": x, "y": y, "kind": names[samples].tolist()}


def overlaps(cases: HeldOut, model: Operator) -> list[dict[str, Any]]:
    """For each pair of modalities, from the features that each gives alone."""
    samples = cases.spaced(CASES, among=cases.labels <= Label.P)
    alone = {}
    for modality in cases.inputs.modalities:
        features = _features(cases, model, samples, partial(cases.inputs.only, [modality]))
        has = features.any(1).numpy()  # pooling no tokens gives zeros
        alone[modality] = [
            features[has & (cases.labels[samples] == label)] for label in (Label.NOT_P, Label.P)
        ]
    return [
        {
            "pair": [first, second],
            "mixing": [mixing(*both) for both in zip(alone[first], alone[second], strict=True)],
            "transfer": (transfer(alone[first], alone[second]) + transfer(alone[second], alone[first])) / 2,
        }
        for first, second in itertools.combinations(alone, 2)
        if min(map(len, alone[first] + alone[second])) > 1
    ]


def mixing(first: Tensor, second: Tensor) -> float:
    """How often near neighbours are of the other kind: 0 if never, and 1 if as often as by chance."""
    count = min(len(first), len(second))
    points, kinds = torch.cat([first[:count], second[:count]]), torch.arange(2 * count) >= count
    distances = torch.cdist(points, points).fill_diagonal_(torch.inf)
    near = distances.topk(min(NEIGHBOURS, count - 1), largest=False).indices
    return min((kinds[near] != kinds[:, None]).double().mean().item() * (2 * count - 1) / count, 1)


def transfer(source: list[Tensor], target: list[Tensor]) -> float:
    """The AUC in `target` along the direction from not-P to P in `source`."""
    scores = (torch.cat(target) @ (source[1].mean(0) - source[0].mean(0))).numpy()
    return plain_auc(scores, np.repeat([False, True], list(map(len, target))))


def _features(cases: HeldOut, model: Operator, samples: np.ndarray, change: Any = None) -> Tensor:
    """As the head sees them."""
    features = cases.collect(model, samples, "features", change=change)[0].double()
    return functional.layer_norm(features, features.shape[1:])
