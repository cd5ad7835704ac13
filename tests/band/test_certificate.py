import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from pnpscale.band import Band, cases_needed, certify
from pnpscale.band.certificate import ClassScores
from pnpscale.band.metrics import auc, error_rates, quality


def two_classes(negatives, positives):
    return np.r_[negatives, positives], np.r_[np.zeros(len(negatives)), np.ones(len(positives))]


def test_cases_needed():
    assert (cases_needed(0.05, 0.1), cases_needed(0.01, 0.1)) == (59, 299)


@pytest.mark.parametrize(("count", "certified"), [(0, False), (58, False), (59, True)])
def test_too_few_cases_certify_nothing(count, certified):
    band = certify(*two_classes(np.linspace(0, 0.6, 500), np.linspace(0.3, 1, count)))
    assert band.certified == certified
    assert band.lower == (0.3 if certified else 0.1)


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
    assert band.choose([0.69, 0.7, 0.71]).tolist() == ["not-P", "undecided", "P"]


@pytest.mark.parametrize(("top", "bottom", "cut"), [(0.2, 0.9, 0.5), (0.6, 0.9, 0.6), (0.1, 0.3, 0.3)])
def test_separated_classes_leave_a_single_cut(top, bottom, cut):
    band = certify(*two_classes(np.linspace(0, top, 60), np.linspace(bottom, 1, 60)))
    assert band.lower == band.upper == cut


@pytest.mark.parametrize(
    ("scores", "labels"), [([0.1, np.nan], [0, 1]), ([3, 0], [0, 1]), ([0, 1], [0, 2]), ([0], [0, 1])]
)
def test_bad_input_is_refused(scores, labels):
    with pytest.raises(ValueError, match="probabilities"):
        certify(scores, labels)


def test_metrics():
    negatives, positives = (
        ClassScores.of(np.array([0.1, 0.2, 0.5, 0.9])),
        ClassScores.of(np.array([0.1, 0.7, 0.95])),
    )
    band = Band(0.2, 0.7, 0.05, 0.1, True, 4, 3)
    scores, labels = two_classes(negatives.scores, positives.scores)
    expected = {
        "auc": roc_auc_score(labels, scores),
        "accuracy": 4 / 7,
        "youden_j": 2 / 3 - 1 / 2,
        "undecided": 3 / 7,
    }
    assert quality(band, negatives, positives) == pytest.approx(expected)
    assert error_rates(band, negatives, positives) == pytest.approx({"fpr": 1 / 4, "fnr": 1 / 3})
    assert auc(negatives, ClassScores.of(np.array([]))) is None
