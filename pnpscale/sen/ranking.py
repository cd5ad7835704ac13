"""Which groups a FLOP budget has room for."""

from collections.abc import Sequence

import numpy as np


def within_budget(
    worth: Sequence[np.ndarray],
    costs: Sequence[int],
    budget: float,
    ranking: str,
    random: np.random.Generator,
    required: Sequence[bool] = (),
) -> list[np.ndarray]:
    """For each layer, which groups stay. Its `worth` is by group, and a `required` layer keeps one."""
    scores = []
    for depth, (own, cost) in enumerate(zip(worth, costs, strict=True)):
        place, chance = (own.argsort().argsort() + 1) / max(len(own), 1), random.exponential(size=len(own))
        by_ranking = {"random": chance, "cost": chance / cost, "uniform": place, "depth": place - depth}
        scores.append(np.array(by_ranking.get(ranking, own / cost), float))
        if required and required[depth]:
            scores[-1][scores[-1].argmax()] = np.inf
    sizes = list(map(len, worth))
    each_cost, stays = np.repeat(costs, sizes), np.zeros(sum(sizes), bool)
    for group in np.argsort(-np.concatenate(scores), kind="stable"):
        if each_cost[group] <= budget:
            stays[group], budget = True, budget - each_cost[group]
    return np.split(stays, np.cumsum(sizes)[:-1])
