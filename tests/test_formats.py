"""What an earlier release stored must keep its meaning. Never regenerate tests/stored; add to it."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import pnpscale
from pnpscale.data.dataset import Dataset
from pnpscale.data.reader import check_shards
from pnpscale.deploy.bundle import load_bundle
from pnpscale.deploy.known_cases import ALL_USES, known_among
from pnpscale.engine import checkpoints
from pnpscale.evaluation.monitor import GuardState
from pnpscale.system.storage import locate
from tests.harness import held_out, losses, reader_of, summary, tensors

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("run", ["1/classify", "1/segment", "2/classify"])
def test_a_stored_model_gives_its_stored_scores_on_stored_data(run):
    dataset = Dataset.open(STORED / "1/data")
    check_shards(dataset)
    images = reader_of(dataset, "val", with_masks=True).read(np.arange(4))["images"]
    scores = [answer.probability for answer in pnpscale.load(STORED / run / "model").predict(images)]
    assert scores == pytest.approx(json.loads((STORED / run / "scores.json").read_text()), abs=1e-5)
    reasons = [answer.reason for answer in pnpscale.load(STORED / run).predict([*images, 0 * images[0]])]
    assert ["unlike" in reason for reason in reasons] == [False] * 4 + [not run.startswith("1/")]


def test_a_stored_mixed_model_gives_its_stored_scores_on_stored_rows():
    dataset, bundle = Dataset.open(STORED / "3/data"), load_bundle(locate(STORED / "3/mixed"))
    check_shards(dataset)
    cases = held_out(bundle, dataset, "test", 4)
    scores = cases.judge(bundle.model, bundle.safeguards).probabilities.tolist()
    assert scores == pytest.approx(json.loads((STORED / "3/mixed/scores.json").read_text()), abs=1e-5)


def test_a_stored_ensemble_gives_its_stored_scores_and_knows_its_cases():
    dataset, run = Dataset.open(STORED / "4/data"), STORED / "4/folds"
    check_shards(dataset)
    images = reader_of(dataset, "val").read(np.arange(4))["images"]
    scores = [answer.probability for answer in pnpscale.load(run).predict(images)]
    assert scores == pytest.approx(json.loads((run / "scores.json").read_text()), abs=1e-5)
    elsewhere = [dataclasses.replace(cases, data="another pack") for cases in load_bundle(locate(run)).known]
    assert known_among(dataset, "train", elsewhere, ALL_USES).all()
    assert not known_among(dataset, "test", elsewhere, ALL_USES).any()


@pytest.mark.slow
def test_a_stored_folds_checkpoint_holds_its_member(two_ranks):
    member = load_bundle(locate(STORED / "4/folds")).model.members[0]
    expected = {name: weight.detach().numpy() for name, weight in member.named_parameters()}
    np.testing.assert_equal(two_ranks.run(checkpoint_weights, "4/folds")[1], expected)


def teacher_and_student():
    snapshot, state, _ = checkpoints.latest(locate(STORED / "3/pretrain/checkpoints"))
    assert GuardState(**state["guard"]).peak_distance
    return [tensors(snapshot, role)["prototypes"].numpy() for role in ("teacher", "value")]


@pytest.mark.slow
def test_a_stored_pretraining_run_has_its_teacher_and_can_be_started_from(one_rank, tmp_path):
    teacher, student = one_rank.run(teacher_and_student)[0]
    assert 0 < np.abs(teacher - student).max() < 0.01
    keys = f"init={STORED}/3/pretrain", "model.stem_width=2", "model.token_width=4", "train.steps=1"
    new = summary(one_rank.train(STORED / "3/data", tmp_path, *keys))["start"]["new"]
    assert new == ["mixer", "head", "slopes", "bias"]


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


@pytest.mark.slow
def test_a_stored_run_that_was_stopped_ends_as_it_would_have(one_rank, tmp_path):
    folder = shutil.copytree(STORED / "3/stopped", tmp_path / "run")
    small = "model.stem_width=2", "model.token_width=4", "model.depth=1", "train.batch_size=3"
    one_rank.train(STORED / "1/data", folder, *small, "train.steps=12", "sen.interval=4")
    assert losses(folder) == pytest.approx(json.loads((folder / "losses.json").read_text()), abs=1e-5)


def test_a_callers_rounding_neither_changes_scores_nor_is_changed():
    model, image = pnpscale.load(STORED / "2/classify"), np.arange(64, dtype=np.uint8).reshape(8, 8)
    expected, seen = model.predict(image)[0].probability, []
    model.bundle.model.register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.matmul.fp32_precision)
    )
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert model.predict(image)[0].probability == expected
        assert (seen, torch.get_float32_matmul_precision()) == (["ieee"], "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


def ramp(number):
    """The images of 4/compressed. Their rows wrap around 256."""
    down, across = np.indices((64, 64))
    return ((number + 5) * down + across**2 // (number + 1)).astype(np.uint8)


def test_a_stored_compressed_pack_has_its_pixels_and_subgroups():
    dataset = Dataset.open(STORED / "4/compressed")
    check_shards(dataset)
    assert b".image.zst" in (STORED / "4/compressed/train-000000.tar").read_bytes()
    numbers = [int(Path(name).stem) for name in dataset.sources("train")]
    images = reader_of(dataset, "train").read(np.arange(len(numbers)))["images"]
    np.testing.assert_equal(images[..., 0], np.stack(list(map(ramp, numbers))))
    cells = dataset.cells(["site"])["site"]
    sites = [cells[at] for at in dataset.numbers("train")]
    assert sites == ["north" if number < 4 else "south" for number in numbers]
