"""The rule on simulated results, with the choice of arms included."""

import numpy as np
import pytest
from scipy import stats

from pnpscale.studies.scaling import scaling_law
from pnpscale.studies.statistics import Effect, choose, effect, verdict

SMALLEST, SEEDS, PATIENTS = 0.01, 4, 150
GROUPS = np.arange(PATIENTS).repeat(2)


def simulated_verdict(random, capacity, seed_noise=0.003, case_noise=0.03):
    """A run is lucky or not on both splits alike, and an arm suits some patients, whatever the seed."""

    def arm(gain):
        luck = random.normal(0.2 - gain, seed_noise, (SEEDS, 1))
        suits = random.normal(0, case_noise, PATIENTS)[GROUPS]
        test = luck + suits + random.normal(0, 0.03, (SEEDS, len(GROUPS)))
        return luck[:, 0] + random.normal(0, 0.001, SEEDS), test

    def lever(gain, candidates):
        arms = {str(number): arm(gain) for number in range(candidates)}
        chosen = choose({name: val for name, (val, _) in arms.items()})
        after = np.array([arms[name][1][seed] for seed, name in enumerate(chosen)])
        return effect(arm(0)[1] - after, GROUPS, 0.05)

    return verdict(
        {"capacity": lever(capacity, 4), "optimization": lever(0, 2), "data": lever(0, 1)}, SMALLEST
    )


def share_capacity_limited(*arguments):
    random = np.random.default_rng(0)
    return np.mean([simulated_verdict(random, *arguments) == "capacity-limited" for _ in range(1000)])


@pytest.mark.parametrize("noise", [(0.003, 0.03), (0.03, 0.0), (0.0, 0.3)])
def test_without_an_effect_capacity_is_rarely_named(noise):
    assert share_capacity_limited(0, *noise) <= 0.05


def test_twice_the_smallest_effect_is_found():
    assert share_capacity_limited(2 * SMALLEST) >= 0.8


def test_an_interval_becomes_the_t_interval_where_only_seeds_or_only_cases_vary():
    values = np.array([0.1, 0.3, 0.2, 0.5, 0.25])
    expected = stats.ttest_1samp(values, 0).confidence_interval(1 - 0.1 / 3)
    for gains in (np.tile(values, (3, 1)), np.tile(values, (3, 1)).T):
        found = effect(gains, np.arange(gains.shape[1]), 0.05)
        assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_a_seed_has_no_say_in_its_own_arm_and_a_failure_counts_against_it():
    assert choose({"lucky": np.array([0.0, 0.31, 0.31]), "steady": np.full(3, 0.3)})[0] == "steady"
    assert choose({"fails": np.array([0.1, 0.1, np.inf]), "steady": np.full(3, 0.3)})[:2] == ["steady"] * 2


@pytest.mark.parametrize(
    ("capacity", "data", "expected"),
    [
        ((0.03, 0.01, 0.05), (0.05, 0.001, 0.1), "data-limited"),
        ((0.03, 0.01, 0.05), (0.05, -0.01, 0.1), "capacity-limited"),
        ((0.005, 0.002, 0.008), (0, -0.01, 0.009), "saturated"),
        ((0.005, 0.001, 0.011), (0, -0.01, 0.009), "inconclusive"),
        ((0, 0, 0), None, "inconclusive"),
    ],
)
def test_verdicts(capacity, data, expected):
    effects = {
        "capacity": Effect(*capacity, 4),
        "optimization": Effect(0, 0, 0, 4),
        "data": data and Effect(*data, 4),
    }
    assert verdict(effects, SMALLEST) == expected


def test_a_law_is_fitted_only_where_there_is_one():
    sizes, noise = np.geomspace(1e3, 1e5, 6).repeat(3), np.random.default_rng(0).normal(0, 0.002, 18)
    law = scaling_law(sizes, 0.1 + 5 * sizes**-0.5 + noise)
    assert law["exponent"][1] <= 0.5 <= law["exponent"][2] < 0.7
    assert law["floor"][0] == pytest.approx(0.1, abs=0.01)
    flat = np.random.default_rng(1).normal(0.1, 0.002, (40, 18))
    assert sum(scaling_law(sizes, errors) is not None for errors in flat) <= 3
    assert scaling_law(sizes[:9], 5 * sizes[:9] ** -0.5) is None
