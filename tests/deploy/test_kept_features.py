import numpy as np

from pnpscale.data.dataset import Dataset
from pnpscale.deploy.bundle import load_bundle
from pnpscale.system.storage import locate
from tests.harness import held_out
from tests.test_formats import STORED


def test_kept_cases_pass_the_encoder_once_and_score_the_same():
    bundle, passed = load_bundle(locate(STORED / "4/folds"), "cpu"), []
    cases = held_out(bundle, Dataset.open(STORED / "4/data"), "test", 4)
    plain = cases.judge(bundle.model, bundle.safeguards).probabilities
    bundle.inputs[0].keep_encoded()
    bundle.inputs[0].module.register_forward_hook(lambda _, images, __: passed.append(len(images[0])))
    for _ in range(2):
        np.testing.assert_allclose(cases.judge(bundle.model, bundle.safeguards).probabilities, plain, 1e-5)
    assert sum(passed) == len(cases)
