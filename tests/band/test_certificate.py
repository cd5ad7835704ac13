import math
import re

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit, ndtr

from pnpscale.band import cases_needed, certify
from pnpscale.band.certificate import certify_classes, class_scores, is_below
from pnpscale.config.band import BandConfig
from pnpscale.evaluation.wording import guarantee


def two_classes(negatives, positives):
    return np.r_[negatives, positives], np.r_[np.zeros(len(negatives)), np.ones(len(positives))]


def test_cases_needed():
    assert (cases_needed(0.05, 0.1), cases_needed(0.01, 0.1)) == (59, 299)


@pytest.mark.parametrize(("count", "certified"), [(0, False), (58, False), (59, True)])
def test_too_few_cases_certify_nothing(count, certified):
    band = certify(*two_classes(np.linspace(0, 0.6, 500), np.linspace(0.3, 1, count)))
    assert band.certified == certified
    assert band.lower == pytest.approx(0.3 if certified else 0.1, abs=1e-3)


def test_the_band_is_the_narrowest_that_the_binomial_bound_allows():
    negatives, positives = np.linspace(0, 0.8, 200), np.linspace(0.2, 1, 200)
    band = certify(*two_classes(negatives, positives))
    for errors in ((negatives > band.upper).sum(), (positives < band.lower).sum()):
        assert stats.binom.cdf(errors, 200, 0.05) <= 0.05 < stats.binom.cdf(errors + 1, 200, 0.05)


@pytest.mark.parametrize("copies", [1, 5])
def test_the_guarantee_fails_no_more_often_than_delta(copies):
    """Scores are uniform, so a threshold gives its true error. A patient's images are nearly copies."""
    random, failures = np.random.default_rng(0), 0
    for _ in range(1000):
        patients = np.r_[random.uniform(0, 0.8, 150), random.uniform(0.2, 1, 150)]
        labels, groups = np.repeat([0, 1], 150 * copies), np.arange(300).repeat(copies)
        band = certify(
            patients.repeat(copies) * (1 - 1e-9 * random.random(300 * copies)), labels, groups=groups
        )
        failures += (0.8 - band.upper) / 0.8 > 0.05 or (band.lower - 0.2) / 0.8 > 0.05
    assert 0 < failures <= 100 + 3 * np.sqrt(90)


def test_tied_scores_are_undecided():
    band = certify(*two_classes(np.full(100, 0.7), np.full(100, 0.7)))
    assert band.choose([0.49, 0.5, 0.7, 0.71]).tolist() == ["not-P", "undecided", "undecided", "P"]


@pytest.mark.parametrize("tie", [1e-9, 0.3, 0.5, 0.7, 0.9999999])
def test_rounding_moves_no_tied_group_across_the_band(tie):
    tie = np.float32(tie)
    band = certify(*two_classes(np.full(100, tie), np.full(100, tie)))
    assert set(band.choose([np.nextafter(tie, np.float32(0)), np.nextafter(tie, np.float32(1))])) == {
        "undecided"
    }


def test_the_guarantee_holds_for_few_distinct_scores_that_are_rounded_anew():
    random, failures = np.random.default_rng(0), 0
    levels, shares = np.linspace(0.2, 0.8, 7), np.array([0.4, 0.3, 0.15, 0.07, 0.025, 0.04, 0.015])
    for _ in range(1000):
        band = certify(*two_classes(*(random.choice(each, 300, p=shares) for each in (levels, levels[::-1]))))
        errors = shares[levels * (1 + 1e-6) > band.upper], shares[levels[::-1] * (1 - 1e-6) < band.lower]
        failures += max(side.sum() for side in errors) > 0.05
    assert 0 < failures <= 100


def test_the_guarantee_holds_for_unequal_patients_and_says_so():
    """The harder fifth have eight images each. An easy patient's scores never pass 0.5."""
    random, failures = np.random.default_rng(0), 0
    for _ in range(400):
        hard = random.random(600) < 0.2
        groups = np.arange(600).repeat(1 + 7 * hard)
        wrongness = (random.random(600) / np.where(hard, 1, 2))[groups] * (
            1 - 1e-6 * random.random(len(groups))
        )
        band = certify(np.where(groups % 2, 1 - wrongness, wrongness), groups % 2, groups=groups)
        failures += 0.2 * max(1 - band.upper, band.lower) > 0.05
    assert 0 < failures <= 40
    assert band.unit == "patients"
    assert "on average over patients" in guarantee(band)


def test_betting_accepts_more_small_shares_than_hoeffding_does():
    """At 100 units Hoeffding and Bentkus accept a mean of 0.7%."""
    assert is_below(np.full(100, 0.016), 0.05, 0.05, cases=1000)
    assert not is_below(np.full(100, 0.02), 0.05, 0.05, cases=1000)
    assert [is_below(np.zeros(units), 0.05, 0.05, cases=1000) for units in (58, 59)] == [False, True]


def test_a_few_duplicates_keep_the_exact_bound():
    scores, labels = two_classes(np.linspace(0, 0.8, 200), np.linspace(0.2, 1, 200))
    twice = np.r_[0:400, 0, 399]
    assert certify(scores[twice], labels[twice], groups=twice).upper == certify(scores, labels).upper


@pytest.mark.parametrize(
    ("top", "bottom", "ends"),
    [(0.2, 0.8, (0.2, 0.8)), (0.6, 0.8, (0.5, 0.8)), (0.2, 0.3, (0.2, 0.5)), (0.01, 0.99, (0.1, 0.9))],
)
def test_the_band_covers_one_half_and_the_gap_between_separated_classes(top, bottom, ends):
    band = certify(*two_classes(np.linspace(0, top, 60), np.linspace(bottom, 1, 60)))
    assert (band.lower, band.upper) == pytest.approx(ends, abs=1e-3)
    assert band.lower < 0.5 < band.upper


@pytest.mark.parametrize(
    ("scores", "labels"), [([0.1, np.nan], [0, 1]), ([3, 0], [0, 1]), ([0, 1], [0, 2]), ([0], [0, 1])]
)
def test_bad_input_is_refused(scores, labels):
    with pytest.raises(ValueError, match="probabilities"):
        certify(scores, labels)


@pytest.mark.parametrize("apart", [0.5, 1.5, 4])
def test_a_looser_limit_never_widens_the_band(apart):
    logits = np.random.default_rng(0).normal([[-apart], [apart]], 1, (2, 300))
    bands = [certify(*two_classes(*1 / (1 + np.exp(-logits))), epsilon) for epsilon in (0.05, 0.1, 0.2, 0.4)]
    assert (np.diff([[band.lower, -band.upper] for band in bands], axis=0) >= 0).all()


def test_each_side_can_have_its_own_limit():
    cases = two_classes(np.linspace(0, 0.8, 400), np.linspace(0.2, 1, 40))
    band = certify(*cases, epsilon=(0.01, 0.2))
    assert band.certified
    assert (band.upper, band.lower) == pytest.approx((0.8, certify(*cases, epsilon=0.2).lower), abs=1e-3)
    assert not certify(*cases, epsilon=(0.2, 0.01)).certified


def test_joint_limits_hold_and_give_a_narrower_band():
    random, failures = np.random.default_rng(0), 0
    for _ in range(1000):
        labels = random.random(400) < 0.3
        scores = 0.8 * random.random(400) + 0.2 * labels
        band, by_class = certify(scores, labels, joint=True), certify(scores, labels)
        failures += 0.7 * (0.8 - band.upper) / 0.8 > 0.05 or 0.3 * (band.lower - 0.2) / 0.8 > 0.05
        assert by_class.lower <= band.lower <= band.upper <= by_class.upper
    assert 0 < failures <= 100 + 3 * np.sqrt(90)


def test_a_fixed_band_claims_nothing():
    scores, labels = two_classes(np.linspace(0, 0.8, 200), np.linspace(0.2, 1, 200))
    band = certify_classes(
        class_scores(scores, labels, np.arange(400)), BandConfig(rule="fixed", alpha=0.25, beta=0.3)
    )
    assert (band.lower, band.upper, band.certified) == (0.3, 0.75, False)


@pytest.mark.parametrize("count", [5, 20, 58])
def test_the_advice_on_too_few_cases_can_be_followed(count):
    cases = two_classes(np.linspace(0, 0.6, 500), np.linspace(0.3, 1, count))
    text = guarantee(certify(*cases))
    assert text.startswith("NOT certified: that takes 59 not-P and 59 P")
    reach = float(re.findall(r"band.epsilon=([\d.]+)", text)[0])
    assert certify(*cases, epsilon=reach).certified
    assert not certify(*cases, epsilon=reach - 0.001).certified


@pytest.mark.parametrize("instability", [0, 1.5])
def test_a_band_from_out_of_fold_scores_holds_for_the_folds_mean(instability):
    """75 cases of each class. Each fold's model has an offset, a scale and noise of its own."""
    random, failures = np.random.default_rng(0), 0
    for _ in range(200):
        offsets, scales = instability * random.normal(size=5), np.exp(instability / 3 * random.normal(size=5))
        labels, folds = np.arange(150) % 2, np.arange(150) // 2 % 5
        logits = (
            scales[folds] * random.normal(2.6 * labels - 1.3, math.hypot(1, instability)) + offsets[folds]
        )
        band, spread = (
            certify(expit(logits), labels),
            math.hypot(scales.mean(), instability * np.linalg.norm(scales) / 5),
        )
        ends = (logit([band.upper, band.lower]) - offsets.mean()) * [-1, 1] - 1.3 * scales.mean()
        failures += ndtr(ends / spread).max() > 0.05
    assert failures <= 20
