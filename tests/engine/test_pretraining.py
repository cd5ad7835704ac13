import numpy as np
import pytest
import safetensors.numpy

import pnpscale
from pnpscale.engine import checkpoints
from pnpscale.engine.pretraining import Pretrainer
from pnpscale.evaluation.monitor import GuardState
from pnpscale.run.summary import summary_text
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.harness import SHORT, edits_made, job, lines, losses, summary, tensors
from tests.rows import clinic, pack_table, write_table

pytestmark = pytest.mark.slow
RUN = (
    *SHORT,
    "ssl.prototypes=16",
    "ssl.crops=1",
    "ssl.collapse_below=0",
    "train.batch_size=65",
)


@pytest.fixture(scope="module")
def references(one_rank, phantoms, tmp_path_factory):
    return {
        name: one_rank.train(
            phantoms, tmp_path_factory.mktemp("run"), *RUN, f"ssl={name}", command="pretrain"
        )
        for name in ("dino", "dino-koleo", "sigreg")
    }


def last_checkpoint(folder):
    snapshot, state, _ = checkpoints.latest(locate(folder / "checkpoints"))
    teacher, student = (
        {name: each.numpy() for name, each in tensors(snapshot, role).items()}
        for role in ("teacher", "value")
    )
    return teacher, student, state["objective"]["centre"]


@pytest.mark.parametrize(
    ("name", "stage"), [("dino", 1), ("dino-koleo", 2), ("dino-koleo", 3), ("sigreg", 3)]
)
def test_two_workers_at_any_stage_give_the_losses_edits_and_teacher_of_one(
    references, one_rank, two_ranks, phantoms, tmp_path, name, stage
):
    two_ranks.train(phantoms, tmp_path, *RUN, f"ssl={name}", f"zero.stage={stage}", command="pretrain")
    assert {"grow", "prune"} == {action for _, _, action, _ in edits_made(tmp_path)}
    assert edits_made(tmp_path) == edits_made(references[name])
    assert losses(tmp_path) == pytest.approx(losses(references[name]), abs=2e-4)
    if name != "sigreg":
        (teacher, student, _), (expected, _, _) = (
            one_rank.run(last_checkpoint, each)[0] for each in (tmp_path, references[name])
        )
        for key in student:
            np.testing.assert_allclose(teacher[key], expected[key], atol=1e-5)
        assert np.abs(teacher["down0.weight"] - student["down0.weight"]).max() > 1e-3


def stop_after_an_edit(job):

    run = Pretrainer(job)
    for until in (2, 4):
        run.take_steps(until)
        run.barrier(run.plan_edits(run.validate()))
    run.saver.wait()
    run.engine.close()


def test_a_resume_restores_teacher_and_centre(references, one_rank, phantoms, tmp_path):
    one_rank.run(stop_after_an_edit, job(phantoms, tmp_path, *RUN, "ssl=dino", command="pretrain"))
    one_rank.train(phantoms, tmp_path, *RUN, "ssl=dino", command="pretrain")
    assert losses(tmp_path) == losses(references["dino"])
    resumed, undisturbed = (one_rank.run(last_checkpoint, each)[0] for each in (tmp_path, references["dino"]))
    np.testing.assert_equal(resumed, undisturbed)
    assert any(resumed[2])
    logged = lines(tmp_path / "metrics.jsonl")[-1]
    assert 0 < logged["val_teacher_entropy"] < logged["val_student_entropy"] < np.log(16)


def test_a_frozen_centre_stays_and_bf16_follows_fp32(references, one_rank, phantoms, tmp_path):
    one_rank.train(
        phantoms,
        tmp_path,
        *RUN,
        "ssl=dino",
        "ssl.freeze_centre=0",
        "precision=bf16",
        "train.steps=4",
        command="pretrain",
    )
    assert not any(one_rank.run(last_checkpoint, tmp_path)[0][2])
    assert losses(tmp_path)[0] == pytest.approx(losses(references["dino"])[0], abs=0.1)


def checkpoint_weights(folder, step):
    saver = checkpoints.Saver(locate(folder / "checkpoints"), 1)
    return {name: tensor.numpy() for name, tensor in tensors(saver.load(step)).items()}


@pytest.mark.parametrize(
    ("distances", "warm_up", "stop"),
    [
        ([0.04, 0.095, 0.134, 0.2, 0.3], 0, None),  # begins as a real run of DINO did
        ([0.1, 0.05, 0.04, 0.06, 0.2], 3, None),
        ([0.1, 0.05, 0.04, 0.04, 0.04], 3, 3),
        ([0.3, 0.02, 0.03, 0.05, 0.05], 0, 4),
    ],
)
def test_the_guard_tells_an_early_dip_from_a_collapse(distances, warm_up, stop):
    guard, stops = GuardState(peak_distance=0.6), []
    for at, distance in enumerate(distances):
        guard.observe(distance, 0.25, at < warm_up)
        stops += [at] * guard.collapsed
    assert min(stops, default=None) == stop


def test_the_guard_stops_a_collapse_and_keeps_the_best_checkpoint(one_rank, phantoms, tmp_path):
    keys = (
        "ssl=sigreg",
        "ssl.repulsion=0",
        "ssl.crops=0",
        "train.steps=300",
        "sen.interval=2",
        "sen=fixed",
        "sen.k_max=2",
        "run.keep=1",
        "run.report=true",
    )
    result = summary(one_rank.train(phantoms, tmp_path, *keys, command="pretrain"))
    validations = [line for line in lines(tmp_path / "metrics.jsonl") if "val_loss" in line]
    assert result["collapsed"]
    assert result["best_step"] < result["steps"] == validations[-1]["step"] < 300
    assert result["val"]["probe_auc"] == max(line["val_probe_auc"] for line in validations[:-3])
    saved = safetensors.numpy.load_file(tmp_path / "model" / "weights.safetensors")
    np.testing.assert_equal(saved, one_rank.run(checkpoint_weights, tmp_path, result["best_step"])[0])
    assert "COLLAPSED" in summary_text(job(phantoms, tmp_path, *keys, command="pretrain"))
    assert "Distance between samples" in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="only pretrained"):
        pnpscale.load(tmp_path)


def test_rows_without_labels_pretrain_and_lend_their_vocabulary(one_rank, tmp_path):
    unlabelled = pack_table(
        write_table(tmp_path / "a.csv", clinic(seed=1)), tmp_path / "a", "exclude=outcome"
    )
    labelled = pack_table(write_table(tmp_path / "b.csv", clinic()), tmp_path / "b", "positive=ill")
    first = one_rank.train(
        unlabelled.root, tmp_path / "first", "train.steps=4", "sen.interval=2", command="pretrain"
    )
    second = one_rank.train(labelled.root, tmp_path / "second", "train.steps=2", f"init={first}")
    assert (summary(first)["val"]["probe_auc"], summary(first)["best_step"]) == (None, 4)
    assert summary(second)["start"]["new"] == ["head", "bias"]
    assert pnpscale.load(second).description.preprocessing.rows == unlabelled.preprocessing.rows


@pytest.mark.parametrize(("task", "stage"), [("classify", 1), ("segment", 3)])
def test_frozen_weights_stay_exactly_as_they_were_pretrained(
    references, two_ranks, phantoms, tmp_path, task, stage
):
    keys = (
        f"init={references['dino']}",
        "freeze=true",
        f"task={task}",
        f"zero.stage={stage}",
        "precision=bf16",
    )
    parts = summary(two_ranks.train(phantoms, tmp_path, *SHORT, *keys))["start"]
    before, after = (
        safetensors.numpy.load_file(run / "model/weights.safetensors")
        for run in (references["dino"], tmp_path)
    )
    kept = {
        name.partition(".")[0]
        for name in before.keys() & after.keys()
        if np.array_equal(before[name], after[name])
    }
    assert kept == set(parts["carried"]) == set(parts["frozen"]) >= {"down0", "projection", "position"}
    assert "head" in parts["new"]
    assert edits_made(tmp_path)
    assert not kept & {layer for _, layer, _, _ in edits_made(tmp_path)}
    assert "prototypes" in before.keys() - after.keys()
