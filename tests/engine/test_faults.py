"""Stops, damage and exhausted resources, on real ranks."""

import itertools
import shutil
import threading
from unittest import mock

import pytest
import torch

import pnpscale
from pnpscale.engine.trainer import Trainer
from pnpscale.system import ranks
from pnpscale.system.errors import UserError
from tests.harness import EAGER, edits_made, job, lines, losses

pytestmark = pytest.mark.slow
RUN = ["train.steps=20", *EAGER, "loss.kind=band", "band.alpha=0.45", "run.checkpoint_seconds=0"]


@pytest.fixture(scope="module")
def reference(two_ranks, phantoms, tmp_path_factory):
    return two_ranks.train(phantoms, tmp_path_factory.mktemp("run"), *RUN)


def saved_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("checkpoints/*/snapshot.json"))


def train_until_a_rank_asks_to_stop(job, step):
    from pnpscale.engine.loop import train

    steps = itertools.count(1)
    train(job, lambda: next(steps) >= step and ranks.rank() == 1)


def test_a_stop_between_validations_saves_and_resumes_to_the_same_bits(
    two_ranks, reference, phantoms, tmp_path
):
    two_ranks.run(train_until_a_rank_asks_to_stop, job(phantoms, tmp_path, *RUN[:-1]), 7)
    assert saved_steps(tmp_path)[-1] == 7
    assert not (tmp_path / "summary.json").exists()
    two_ranks.train(phantoms, tmp_path, *RUN)
    assert lines(tmp_path / "metrics.jsonl") == lines(reference / "metrics.jsonl")
    assert edits_made(tmp_path) == edits_made(reference)


def test_only_the_latest_checkpoints_are_kept(one_rank, phantoms, tmp_path):
    one_rank.train(phantoms, tmp_path, *RUN, "run.keep=2", "train.steps=40")
    assert saved_steps(tmp_path)[-1] == 40
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("part-0001-0000.safetensors", lambda content: content[:-1] + b"?"),  # which only rank 1 reads
        ("snapshot.json", lambda content: content[:100]),
        ("snapshot.json", lambda content: content.replace(b'"step": 20', b'"step": 19')),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    two_ranks, reference, phantoms, tmp_path, name, damage
):
    folder = shutil.copytree(reference, tmp_path / "run")
    (folder / "summary.json").unlink()
    file = max(folder.glob(f"checkpoints/*/{name}"))
    file.write_bytes(damage(file.read_bytes()))
    two_ranks.train(phantoms, folder, *RUN)
    (notice,) = (line["notice"] for line in lines(folder / "metrics.jsonl") if "notice" in line)
    assert str(file) in notice
    assert losses(folder) == losses(reference)


def test_a_run_never_starts_again_by_itself(two_ranks, reference, phantoms, tmp_path):
    folder = shutil.copytree(reference, tmp_path / "run")
    (folder / "summary.json").unlink()
    for part in folder.glob("checkpoints/*/part-0000-*"):
        part.unlink()
    with pytest.raises(UserError, match="No sound checkpoint"):
        two_ranks.train(phantoms, folder, *RUN)
    assert losses(folder) == losses(reference)


def train_beside_a_slow_write(job):

    run, gate = Trainer(job), threading.Event()
    if ranks.rank() == 1:
        run.saver._thread.submit(gate.wait)
    run.take_steps(4)
    run.barrier([])
    run.take_steps(12)
    during = run.engine.step, saved_steps(job.folder)
    gate.set()
    run.saver.wait()
    run.engine.close()
    return during, saved_steps(job.folder)


def test_training_goes_on_during_a_write_which_counts_only_when_all_ranks_are_done(
    two_ranks, phantoms, tmp_path
):
    assert two_ranks.run(train_beside_a_slow_write, job(phantoms, tmp_path))[0] == ((12, []), [4])


def test_a_full_disk_names_the_last_good_checkpoint(one_rank, phantoms, tmp_path):
    run = job(phantoms, tmp_path, *RUN[:-1])
    (tmp_path / "checkpoints/step-000000020").mkdir(parents=True)
    (tmp_path / "checkpoints/step-000000020/.part-0000-0000.safetensors.partial").symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"disk is full.*last good checkpoint is .*step-0*8\."):
        one_rank.run(train_until_a_rank_asks_to_stop, run, 99)
    assert one_rank.train(phantoms, tmp_path, *RUN[:-1]).joinpath("summary.json").exists()


def test_an_exhausted_gpu_is_explained(phantoms, tmp_path):
    from pnpscale.engine.failures import explained

    with pytest.raises(UserError, match=r"train\.accumulation"), explained(job(phantoms, tmp_path)):
        raise torch.OutOfMemoryError


def test_a_diverged_run_stops_without_a_checkpoint_of_it(one_rank, phantoms, tmp_path):
    with pytest.raises(UserError, match=r"not finite.*no checkpoint"):
        one_rank.train(phantoms, tmp_path, "train.steps=40", "train.weight_decay=1e9", "sen.interval=20")
    assert not (tmp_path / "checkpoints").exists()


def test_growth_that_would_not_fit_is_skipped_and_logged(one_rank, phantoms, tmp_path):
    one_rank.train(phantoms, tmp_path, *RUN, "sen.rule=steps", "sen.max_memory=1e-6")
    assert {(edit["action"], edit["reason"]) for edit in lines(tmp_path / "edits.jsonl")} == {
        ("skip", "would not fit in memory")
    }


def test_the_multipliers_are_shared_by_the_ranks(one_rank, reference, phantoms, tmp_path):
    one_rank.train(phantoms, tmp_path, *RUN)
    alone, shared = (lines(folder / "metrics.jsonl")[-1]["multipliers"] for folder in (tmp_path, reference))
    assert max(alone) > 0
    assert alone == pytest.approx(shared, abs=1e-4)
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=1e-4)


def train_without_memory_for_utilities(job):
    from pnpscale.engine.loop import train

    with mock.patch("pnpscale.evaluation.held_out.measure_utilities", side_effect=torch.OutOfMemoryError):
        train(job)


def test_the_model_is_saved_before_the_optional_passes(one_rank, phantoms, tmp_path):
    with pytest.raises(UserError, match="out of memory"):
        one_rank.run(train_without_memory_for_utilities, job(phantoms, tmp_path, "train.steps=2"))
    assert pnpscale.load(tmp_path).band.certified
    assert one_rank.train(phantoms, tmp_path, "train.steps=2").joinpath("summary.json").exists()


def train_with_broken_gradients(job, steps):
    from pnpscale.engine.loop import train
    from pnpscale.objectives.supervised import Supervised

    calls, loss = itertools.count(1), Supervised.loss

    def broken(*arguments):
        value = loss(*arguments)
        if next(calls) in steps and ranks.rank() == 1:
            value.register_hook(lambda gradient: gradient * torch.nan)
        return value

    with mock.patch.object(Supervised, "loss", broken):
        train(job)


def test_skipped_steps_are_counted_and_many_stop_the_run(two_ranks, phantoms, tmp_path):
    two_ranks.run(train_with_broken_gradients, job(phantoms, tmp_path / "few", "train.steps=4"), [2, 3])
    logged = lines(tmp_path / "few/metrics.jsonl")
    assert [line["skipped_steps"] for line in logged] == [0, 1, 2, 2]
    assert [bool(line["gradient_norm"]) for line in logged] == [True, False, False, True]
    many = job(phantoms, tmp_path / "many", "train.steps=99", "sen.interval=99")
    with pytest.raises(UserError, match="not finite in 20 of the last 40 steps"):
        two_ranks.run(train_with_broken_gradients, many, range(0, 99, 2))
