"""Cuts a frozen encoder to a FLOP budget, so that what is left imitates the whole on the user's images.

A group is worth what the features would lose once the other groups of its unit have made up for it, as in
Optimal Brain Surgeon. Making up for it is least squares, so a cut takes no training and no labels.
"""

from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pnpscale.model.encoder import UNSCALED, Encoder, EncoderPlan, rounded, statistics_of, unit_of
from pnpscale.model.units import GatedUnit
from pnpscale.sen.ranking import within_budget

Kept = list[list[int]]  # for each unit that is left, the places of its groups
AT_ONCE, ROUNDS, DIRECTIONS = 8, 3, 128
RIDGE = 0.01  # of a feature's mean variance


class Cutter:
    def __init__(self, whole: Encoder, images: Tensor) -> None:
        """It standardises `whole` for these images."""
        self._whole, self._units = whole, cast(list[GatedUnit], list(whole.units))
        self._first = whole.embedded(images)
        parts = (list(whole.after_each_unit(part)) for part in self._first.split(AT_ONCE))
        self._targets = list(map(torch.cat, zip(*parts, strict=True)))  # the tokens after each unit
        whole.statistics = UNSCALED
        whole.statistics = statistics_of(whole.features(self._targets))
        self._features, self._known = whole.features(self._targets), dict[tuple[int, bytes], np.ndarray]()

    def kept(self, budget: int, blocks: int, ranking: str) -> Kept:
        """Among the first so many blocks. A group's worth rises as its like go, so they go in rounds."""
        plan, random = self._whole.plan, np.random.default_rng(0)
        kept = [np.arange(count) for count in plan.counts[: 2 * blocks]]
        costs = [layer.group_flops for layer in plan.layers[: 2 * blocks]]
        start = sum(cost * len(own) for cost, own in zip(costs, kept, strict=True))
        for ceiling in np.geomspace(start, max(budget - plan.embedding_flops, 1), ROUNDS + 1)[1:] + 0.5:
            by_chance = ranking in ("random", "cost")
            worth = [own if by_chance else self._worth(at, own) for at, own in enumerate(kept)]
            stays = within_budget(worth, costs, ceiling, ranking, random)
            kept = [own[chosen] for own, chosen in zip(kept, stays, strict=True)]
        return [own.tolist() for own in kept]

    def refitted(self, kept: Kept) -> tuple[Encoder, float]:
        """With its `agreement`. Each unit in turn is fitted to reach the whole network's tokens."""
        weights, x, shifts, tokens = dict(self._whole.named_buffers()), self._first, [], []
        for at, groups in enumerate(kept):
            whole = self._units[at]
            own = {
                name: _of_groups(getattr(whole, name), axis, whole.groups, groups)
                for name, axis in whole.group_axes.items()
            }
            if groups:
                unit = unit_of(whole.layer, len(groups)).requires_grad_(False)
                unit.load_state_dict(own)
                hidden = torch.cat([unit.activate(unit.expand(part, None)) for part in x.split(AT_ONCE)])
                centred = (hidden - hidden.mean((0, 1))).flatten(0, 1)
                square = centred.T @ centred
                missed = centred.T @ (self._targets[at] - x).flatten(0, 1) - square @ own["output"].T
                own["output"] += torch.linalg.solve(_ridged(square), missed).T
                x = x + hidden @ own["output"].T
            shifts.append((self._targets[at] - x).mean((0, 1)))
            tokens.append(x := x + shifts[-1])
            weights |= {f"units.{at}.{name}": tensor for name, tensor in own.items()}
        weights |= {"shifts": torch.stack(shifts), "statistics": UNSCALED}
        cut = Encoder(self._whole.plan, {name: rounded(tensor) for name, tensor in weights.items()})
        cut.statistics = statistics_of(cut.features(tokens))
        return cut, _agreement(self._features, cut.features(tokens))

    def _worth(self, at: int, groups: np.ndarray) -> np.ndarray:
        if (key := (at, groups.tobytes())) not in self._known:
            self._known[key] = self._loss_without_each(at, groups) if len(groups) else np.zeros(0)
        return self._known[key]

    def _loss_without_each(self, at: int, groups: np.ndarray) -> np.ndarray:
        unit, (covariance, sensitivity) = self._units[at], self._statistics[at]
        columns = _of_groups(covariance, 1, unit.groups, groups.tolist())
        own = _of_groups(columns, 0, unit.groups, groups.tolist())
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(_ridged(own)))
        output, shape = unit.output @ columns @ inverse, (len(groups), unit.layer.group_size)
        harm = torch.einsum(
            "dgi,dgj->gij", output.unflatten(1, shape), (sensitivity @ output).unflatten(1, shape)
        )
        # Of each group's features, the covariance that the other groups do not explain.
        unique = torch.einsum("gigj->gij", inverse.view(*shape, *shape)).inverse()
        return (unique * harm).sum((1, 2)).numpy()

    @cached_property
    def _statistics(self) -> list[tuple[Tensor, Tensor]]:
        """For each unit: the covariance of its hidden features, and how errors in its output matter."""
        sums = [[torch.zeros(())] * 3 for _ in self._units]

        def watch(at: int, _: Tensor, hidden: Tensor, present: None) -> Tensor:
            flat = hidden.detach().flatten(0, 1)
            sums[at][:2] = sums[at][0] + flat.sum(0), sums[at][1] + flat.T @ flat
            return hidden

        # A probe learns first the directions in which the images differ most, so those count most.
        generator = torch.Generator().manual_seed(0)
        features = self._features.flatten(0, 1)
        directions = features[torch.randperm(len(features), generator=generator)[:DIRECTIONS]]
        for at, unit in enumerate(self._units):
            unit.probe = partial(watch, at)
        for part in self._first.split(AT_ONCE):
            with torch.enable_grad():
                tokens = list(self._whole.after_each_unit(part.clone().requires_grad_()))
                own = self._whole.features(tokens)
                mixed = torch.randn(*own.shape[:2], len(directions), generator=generator) @ directions
                gradients = torch.autograd.grad(own, tokens, mixed)
            for at, gradient in enumerate(gradients):
                sums[at][2] = sums[at][2] + gradient.flatten(0, 1).T @ gradient.flatten(0, 1)
        for unit in self._units:
            unit.probe = None
        count = self._first.shape[:2].numel()
        return [(square - total * total[..., None] / count, gradient) for total, square, gradient in sums]


def depths_to_try(plan: EncoderPlan, budget: int, ranking: str) -> list[int]:
    """In blocks: the fewest that fill the budget, all of them, and midway."""
    costs = np.cumsum(
        [layer.group_flops * count for layer, count in zip(plan.layers, plan.counts, strict=True)]
    )[1::2]
    least = min(int(costs.searchsorted(budget - plan.embedding_flops)) + 1, len(costs))
    return [least] if ranking == "depth" else sorted({least, (least + len(costs) + 1) // 2, len(costs)})


def _agreement(first: Tensor, second: Tensor) -> float:
    """The correlation of two networks' likenesses between cases, which are all that a linear probe sees."""
    rows = [each.flatten(0, 1)[:: max(each.shape[:2].numel() // 1000, 1)] for each in (first, second)]
    pairs = tuple(torch.triu_indices(len(rows[0]), len(rows[0]), 1))
    likenesses = [(centred @ centred.T)[pairs] for centred in (each - each.mean(0) for each in rows)]
    return torch.corrcoef(torch.stack(likenesses))[0, 1].nan_to_num().item()


def _of_groups(tensor: Tensor, axis: int, count: int, groups: list[int]) -> Tensor:
    if not count:
        return tensor
    chosen = tensor.unflatten(axis, (count, -1)).index_select(axis, torch.tensor(groups, dtype=torch.long))
    return chosen.flatten(axis, axis + 1)


def _ridged(covariance: Tensor) -> Tensor:
    return covariance + (RIDGE * covariance.diagonal().mean() + 1e-6) * torch.eye(len(covariance))
