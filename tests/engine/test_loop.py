import numpy as np
import pandas as pd
import pytest

import pnpscale
from pnpscale.band.certificate import certify
from pnpscale.data.dataset import Dataset
from pnpscale.engine.trainer import Trainer
from tests.harness import EAGER, edits_made, job, lines, losses, reader_of, summary

pytestmark = pytest.mark.slow
RUN = ["train.steps=20", *EAGER]


@pytest.fixture(scope="module", params=["classify", "segment"])
def task(request):
    return f"task={request.param}"


@pytest.fixture(scope="module")
def reference(task, one_rank, phantoms, tmp_path_factory):
    folder = one_rank.train(phantoms, tmp_path_factory.mktemp("run"), *RUN, task)
    assert {"grow", "prune"} == {action for _, _, action, _ in edits_made(folder)}
    return folder


def read_split(root, split):
    reader = reader_of(Dataset.open(root), split, with_masks=True)
    return reader.read(np.arange(len(reader)))


@pytest.mark.parametrize(
    ("ranks", "stage", "accumulation"),
    [
        ("one_rank", 2, 1),
        ("one_rank", 3, 1),
        ("one_rank", 1, 3),
        *(("two_ranks", s, a) for s in (1, 2, 3) for a in (1, 2)),
    ],
)
def test_results_do_not_depend_on_workers_stage_accumulation_or_recomputing(
    request, task, reference, phantoms, tmp_path, ranks, stage, accumulation
):
    layout = (
        f"zero.stage={stage}",
        f"train.accumulation={accumulation}",
        f"train.recompute={accumulation > 1}",
    )
    request.getfixturevalue(ranks).train(phantoms, tmp_path, *RUN, task, *layout)
    assert edits_made(tmp_path) == edits_made(reference)
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=1e-4)
    assert summary(tmp_path)["test"]["loss"] == pytest.approx(summary(reference)["test"]["loss"], abs=1e-4)
    assert summary(tmp_path)["band"] == pytest.approx(summary(reference)["band"], abs=2e-3)


def stop_two_steps_after_a_barrier(job):

    run = Trainer(job)
    for until in (4, 8):
        run.take_steps(until)
        run.barrier(run.plan_edits(run.validate()))
    run.take_steps(10)
    run.validate()
    run.metrics.flush()
    run.saver.wait()
    run.engine.close()


@pytest.mark.parametrize(("ranks", "stage", "tolerance"), [("one_rank", 1, 0), ("two_ranks", 3, 1e-4)])
def test_a_resumed_run_repeats_an_undisturbed_one(
    request, task, reference, one_rank, phantoms, tmp_path, ranks, stage, tolerance
):
    one_rank.run(stop_two_steps_after_a_barrier, job(phantoms, tmp_path, *RUN, task))
    assert lines(tmp_path / "metrics.jsonl")[-1]["step"] == 10
    request.getfixturevalue(ranks).train(phantoms, tmp_path, *RUN, task, f"zero.stage={stage}")
    assert edits_made(tmp_path) == edits_made(reference)
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=tolerance, rel=0)
    assert summary(tmp_path)["train_flops"] == summary(reference)["train_flops"]


def fail_to_edit(job):
    from pnpscale.sen.edits import Edit

    run = Trainer(job)
    run.take_steps(4)
    run.barrier([])
    run.take_steps(8)
    with pytest.raises(ValueError, match="head"):
        run.barrier([Edit("head", "prune", run.engine.architecture.groups["head"], "")])
    run.engine.close()
    return Trainer(job).engine.step


def test_a_failed_edit_leaves_the_last_checkpoint(two_ranks, phantoms, tmp_path):
    assert two_ranks.run(fail_to_edit, job(phantoms, tmp_path, *RUN)) == [4, 4]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bf16_follows_fp32_and_certifies_the_scores_that_predict_gives(two_ranks, phantoms, tmp_path, stage):
    run = "train.steps=8", "sen.rule=steps", "sen.patience=2", "sen.interval=2", f"zero.stage={stage}"
    exact = two_ranks.train(phantoms, tmp_path / "fp32", *run)
    rounded = two_ranks.train(phantoms, tmp_path / "bf16", *run, "precision=bf16")
    assert edits_made(rounded)
    assert losses(rounded) != losses(exact)
    assert losses(rounded) == pytest.approx(losses(exact), abs=0.03)
    model, cases = pnpscale.load(rounded / "model"), read_split(phantoms, "calibration")
    scores = np.array([answer.probability for answer in model.predict(cases["images"])])
    band = certify(scores[cases["labels"] < 2], cases["labels"][cases["labels"] < 2])
    assert band.certified
    assert (model.band.lower, model.band.upper) == pytest.approx((band.lower, band.upper), abs=1e-6)


@pytest.mark.parametrize("crop", [32, 20])
def test_segmentation_learns_and_its_summary_matches_the_predicted_masks(two_ranks, phantoms, tmp_path, crop):
    run = (
        "task=segment",
        f"data.crop={crop}",
        "train.steps=300",
        "band.epsilon=0.2",
        "train.learning_rate=0.01",
    )
    two_ranks.train(phantoms, tmp_path, *run, "sen=fixed", "sen.k_max=2", "sen.interval=300")
    cases, test = read_split(phantoms, "test"), summary(tmp_path)["test"]
    model = pnpscale.load(tmp_path)
    masks, truth = (
        np.stack([answer.band_mask for answer in model.predict(cases["images"])]),
        cases["masks"] == 1,
    )
    missed = pd.Series(
        [(mask[lesion] == 0).mean() for mask, lesion in zip(masks, truth, strict=True) if lesion.any()]
    )
    assert model.band.certified
    assert test["auc"] > 0.95
    assert test["fnr"] == pytest.approx(missed.mean(), abs=0.01)
    assert test["undecided"] == pytest.approx((masks == 128).mean(), abs=0.01)
