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

STORED = Path(__file__).parent / "stored/1"


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_a_stored_model_gives_its_stored_scores_on_stored_data(task):
    dataset = Dataset.open(STORED / "data")
    check_shards(dataset)
    images = SplitReader(dataset, "val", with_masks=True).read(np.arange(4)).images
    scores = [answer.probability for answer in pnpscale.load(STORED / task / "model").predict(images)]
    assert scores == pytest.approx(json.loads((STORED / task / "scores.json").read_text()), abs=1e-5)


def checkpoint_weights():
    from pnpscale.engine.results import Totals
    from pnpscale.sen.manager import GateState

    snapshot, state, _ = checkpoints.latest(locate(STORED / "classify/checkpoints"))
    assert Totals(**state["totals"]).train_flops
    assert GateState(**state["gates"]).history
    return {name: tensor.numpy() for name, tensor in tensors(snapshot).items()}


@pytest.mark.slow
def test_a_stored_checkpoint_holds_the_stored_model(two_ranks):
    weights = safetensors.numpy.load_file(STORED / "classify/model/weights.safetensors")
    np.testing.assert_equal(two_ranks.run(checkpoint_weights)[1], weights)
