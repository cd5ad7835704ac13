import numpy as np
import pytest
from scipy.special import expit

from pnpscale.band import Band
from pnpscale.band.certificate import class_scores
from pnpscale.band.shift import Reference, count_below

BAND = Band(0.4, 0.6, 0.05, 0.1, True, 99, 99)


def cases(random, count, prevalence=0.5, each=1, levels=None):
    """Views, labels and groups. A patient's cases are nearly copies, and all views depend on the label."""
    groups = np.arange(count) // each
    labels = (random.random(count) < prevalence).astype(int)[groups]
    views = random.normal(size=(count, 12))[groups] + 0.1 * random.normal(size=(count, 12))
    views += (4 * labels - 2)[:, None] * np.linspace(1, 0, 12)
    return (views if levels is None else views.round() + 1e-6 * random.normal()), labels, groups


def fitted(views, labels, groups):
    return Reference.fit(views, labels, groups, class_scores(expit(views[:, 0]), labels, groups))


def shift(reference, views):
    return reference.shift_of(count_below(reference.edges, views), len(views))


@pytest.mark.parametrize("kind", [{}, {"each": 5}, {"levels": True}])
@pytest.mark.parametrize("count", [30, 300, 10_000])
def test_cases_like_the_calibration_cases_are_seldom_flagged_at_any_prevalence(count, kind):
    random = np.random.default_rng(count)
    flagged = [
        shift(fitted(*cases(random, 400, 0.25, **kind)), cases(random, count, prevalence, **kind)[0])
        for prevalence in [0, 0.03, 0.5, 0.9, 1] * 12
    ]
    assert sum(map(bool, flagged)) <= 3


def test_a_huge_batch_of_few_cases_and_a_third_class_are_no_shift():
    random = np.random.default_rng(0)
    pool = cases(random, 400)[0]
    assert not shift(fitted(*cases(random, 400)), pool[random.integers(400, size=100_000)])
    views, labels, groups = cases(random, 900)
    views[:300], labels[:300] = views[:300] / 10, 2
    assert not shift(fitted(views, labels, groups), cases(random, 300)[0] / 10)


@pytest.mark.parametrize(
    ("view", "by", "gross"), [(0, 0.7, False), (0, 2, True), (11, 0.6, False), (11, 3, True)]
)
def test_a_shift_is_found_named_and_graded(view, by, gross):
    random = np.random.default_rng(0)
    reference, batch = fitted(*cases(random, 1000)), cases(random, 600)[0]
    batch[:, view] += by
    found = shift(reference, batch)
    assert (found.view, found.gross) == (view and -1, gross)
    band = reference.band_under(found, BAND)
    quartiles = expit([-2 + 0.674, 2 - 0.674])
    assert (band.lower, band.upper) == pytest.approx((0, 1) if gross else quartiles, abs=0.03)
    assert not band.certified
    assert not shift(reference, batch[:29])


def test_a_view_that_goes_missing_is_a_shift():
    random = np.random.default_rng(0)
    reference, batch = fitted(*cases(random, 400)), cases(random, 60)[0]
    batch[:, 5] = np.nan
    assert shift(reference, batch).gross
