"""What an earlier release stored must keep its meaning. Never regenerate tests/stored; add to it."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pnpscale
from pnpscale.data.dataset import Dataset
from pnpscale.data.reader import SplitReader, check_shards
from pnpscale.engine import checkpoints
from pnpscale.storage import locate
from tests.harness import tensors

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("run", ["1/classify", "1/segment", "2/classify"])
def test_a_stored_model_gives_its_stored_scores_on_stored_data(run):
    dataset = Dataset.open(STORED / "1/data")
    check_shards(dataset)
    images = SplitReader(dataset, "val", with_masks=True).read(np.arange(4)).inputs["images"]
    scores = [answer.probability for answer in pnpscale.load(STORED / run / "model").predict(images)]
    assert scores == pytest.approx(json.loads((STORED / run / "scores.json").read_text()), abs=1e-5)
    reasons = [answer.reason for answer in pnpscale.load(STORED / run).predict([*images, 0 * images[0]])]
    assert ["unlike" in reason for reason in reasons] == [False] * 4 + [not run.startswith("1/")]


def checkpoint_weights(run):
    from pnpscale.engine.results import Totals
    from pnpscale.sen.manager import GateState

    snapshot, state, _ = checkpoints.latest(locate(STORED / run / "checkpoints"))
    assert Totals(**state["totals"]).train_flops
    assert GateState(**state["gates"]).history
    return {name: tensor.numpy() for name, tensor in tensors(snapshot).items()}


@pytest.mark.slow
@pytest.mark.parametrize("run", ["1/classify", "2/classify"])
def test_a_stored_checkpoint_holds_the_stored_model(two_ranks, run):
    weights = safetensors.numpy.load_file(STORED / run / "model/weights.safetensors")
    expected = {name: weight for name, weight in weights.items() if not name.startswith("familiarity.")}
    np.testing.assert_equal(two_ranks.run(checkpoint_weights, run)[1], expected)
