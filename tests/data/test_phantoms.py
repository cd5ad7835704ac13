import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pnpscale.data.phantoms import TARGETS, bayes_scores, generate
from pnpscale.decode.labels import Label


@pytest.fixture(scope="module")
def sample():
    return generate(4000, np.random.default_rng(1))


def test_the_halo_never_occurs_in_a_negative_and_masks_mark_only_lesions(sample):
    assert set(sample.labels[sample.halos]) == {Label.P, Label.AMBIGUOUS}
    assert (sample.masks.any((1, 2)) == (sample.labels == Label.P)).all()


def test_the_bayes_score_is_calibrated_and_the_task_is_not_trivial(sample):
    scores, targets = bayes_scores(sample.images), np.array([TARGETS[label] for label in sample.labels])
    for low in np.arange(0, 1, 0.2):
        members = (low <= scores) & (scores <= low + 0.2)
        assert targets[members].mean() == pytest.approx(
            scores[members].mean(), abs=1.5 / np.sqrt(members.sum())
        )
    clear = sample.labels != Label.AMBIGUOUS
    assert 0.95 < roc_auc_score(sample.labels[clear], scores[clear]) < 0.995
