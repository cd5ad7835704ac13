"""From errors per seed and case to each lever's effect, and from the effects to a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

LEVERS = ("capacity", "optimization", "data")


@dataclass(frozen=True)
class Effect:
    """The fall in test error. Each end of the interval is wrong with a chance of α / 3."""

    value: float
    low: float
    high: float
    seeds: int


def choose(val_errors: Mapping[str, np.ndarray]) -> list[str]:
    """For each seed, the arm with the least validation error on the other seeds.

    An arm that was lucky with a seed is lucky on validation and test alike, so that seed has no say. A run
    that failed has an infinite error.
    """
    names, table = list(val_errors), np.minimum(np.array(list(val_errors.values())), 1)
    return [names[np.delete(table, seed, 1).mean(1).argmin()] for seed in range(table.shape[1])]


def effect(
    gains: np.ndarray, groups: np.ndarray, alpha: float, own: Sequence[np.ndarray] = ()
) -> Effect | None:
    """`gains` is seeds × cases, which are crossed random factors. A seed may also have cases of its `own`."""
    if len(gains) < 2 or len(np.unique(groups)) < 2:
        return None
    value, units = gains.mean(), np.unique(groups, return_inverse=True)[1]
    table = np.array([np.bincount(units, seed - value) for seed in gains]) / np.bincount(units).mean()
    seeds, count = table.shape
    rest = table - table.mean(0) - table.mean(1, keepdims=True)
    means = np.array([np.append(*both).mean() for both in zip(gains, own or gains[:, :0], strict=True)])
    value, from_seeds = means.mean(), means.var(ddof=1) / seeds
    shared = gains.size / (gains.size + sum(map(len, own)))
    # The scatter of the seeds' means already holds what is neither a seed's nor a case's.
    counted = np.square(rest).sum() / ((seeds - 1) * (count - 1) * seeds)
    from_cases = shared**2 * max(table.mean(0).var(ddof=1) - counted, 0) / count
    variance = max(from_seeds + from_cases, 1e-30)
    # Satterthwaite's.
    freedom = variance**2 / max(from_seeds**2 / (seeds - 1) + from_cases**2 / (count - 1), 1e-60)
    margin = stats.t.ppf(1 - alpha / len(LEVERS), freedom) * variance**0.5
    return Effect(float(value), float(value - margin), float(value + margin), seeds)


def detectable(deviation: float, cases: float, seeds: int, alpha: float) -> float:
    """The least effect that is found four times in five, if a case's gain has that `deviation`."""
    return float(
        stats.t.ppf([1 - alpha / len(LEVERS), 0.8], seeds - 1).sum() * deviation / (cases * seeds) ** 0.5
    )


def passing(effects: Mapping[str, Effect | None], smallest: float) -> list[str]:
    """The levers that surely help, by an estimate of at least the smallest effect. The largest is first."""
    sizes = {
        lever: own.value for lever, own in effects.items() if own and own.low > 0 and own.value >= smallest
    }
    return sorted(sizes, key=lambda lever: -sizes[lever])


def undecided(effects: Mapping[str, Effect | None], smallest: float) -> list[str]:
    """The levers that neither pass nor are surely below the smallest effect."""
    passed = passing(effects, smallest)
    return [
        lever for lever, own in effects.items() if lever not in passed and not (own and own.high < smallest)
    ]


def verdict(effects: Mapping[str, Effect | None], smallest: float) -> str:
    if levers := passing(effects, smallest):
        return f"{levers[0]}-limited"
    return "inconclusive" if undecided(effects, smallest) else "saturated"
