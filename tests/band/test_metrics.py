import dataclasses

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from pnpscale.band import Band
from pnpscale.band.metrics import Tally, auc_estimate, contradicted, decision_estimates, proportion

BAND = Band(0.2, 0.7, 0.05, 0.1, True, 99, 99)


def tally(scores, labels, groups=None):
    zones, found, rows = np.zeros((len(scores), 3, 3)), np.zeros((len(scores), 2)), np.arange(len(scores))
    zones[rows, labels, BAND.choose(scores, (0, 1, 2))] = 1
    found[rows, labels] = np.asarray(scores) >= 0.5
    return Tally(zones, found, rows if groups is None else groups)


def test_the_figures():
    scores, labels = np.array([0.1, 0.2, 0.5, 0.9, 0.1, 0.7, 0.95]), [0, 0, 0, 0, 1, 1, 1]
    estimates = decision_estimates(tally(scores, labels))
    assert estimates.pop("ambiguous_undecided") is None
    expected = {"accuracy": 4 / 7, "sensitivity": 2 / 3, "specificity": 1 / 2, "youden_j": 1 / 6}
    expected |= {"undecided": 3 / 7, "fpr": 1 / 4, "fnr": 1 / 3, "ppv": 1 / 2, "npv": 2 / 3}
    assert {name: estimate.value for name, estimate in estimates.items()} == pytest.approx(expected)
    assert auc_estimate(scores, tally(scores, labels)).value == pytest.approx(roc_auc_score(labels, scores))
    assert auc_estimate(scores[:4], tally(scores[:4], labels[:4])) is None


@pytest.mark.parametrize("hits", [0, 3, 40])
@pytest.mark.parametrize("copies", [1, 7])
def test_an_interval_is_the_exact_one_and_copies_do_not_narrow_it(hits, copies):
    groups = np.arange(40).repeat(copies)
    estimate = proportion(groups < hits, np.ones(len(groups)), groups)
    assert estimate[1:] == pytest.approx(tuple(stats.binomtest(hits, 40).proportion_ci()))


def test_intervals_cover_the_truth_for_patients_with_several_images():
    random, covered = np.random.default_rng(0), []
    groups = np.arange(120).repeat(4)
    for _ in range(400):
        labels = groups % 2
        scores = stats.norm.cdf(
            0.8 * random.normal(size=120)[groups] + 0.6 * random.normal(size=480) + 2 * labels - 1
        )
        counts = tally(scores, labels, groups)
        auc, j = auc_estimate(scores, counts), decision_estimates(counts)["youden_j"]
        covered.append(
            [auc.low < stats.norm.cdf(2**0.5) < auc.high, j.low < 2 * stats.norm.cdf(1) - 1 < j.high]
        )
    assert np.mean(covered, 0) == pytest.approx([0.96, 0.96], abs=0.03)


@pytest.mark.parametrize(("errors", "names"), [(10, []), (16, []), (17, ["fpr"])])
def test_only_errors_beyond_chance_contradict_a_certificate(errors, names):
    assert (stats.binom.sf(errors - 1, 200, 0.05) < 0.025) == bool(names)
    scores = np.r_[np.full(errors, 0.9), np.zeros(200 - errors), np.ones(200)]
    counts = tally(scores, np.repeat([0, 1], 200))
    assert contradicted(BAND, counts) == names
    assert not contradicted(dataclasses.replace(BAND, certified=False), counts)
    assert not contradicted(dataclasses.replace(BAND, rule="joint"), counts)


def test_error_rates_count_each_patient_once_as_the_certificate_does():
    scores, groups = np.r_[np.full(8, 0.9), np.zeros(4)], np.r_[np.zeros(8, int), 1:5]
    assert decision_estimates(tally(scores, np.zeros(12, int), groups))["fpr"].value == pytest.approx(1 / 5)
