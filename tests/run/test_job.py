import shutil

import pytest

from pnpscale.config.cli import parse
from pnpscale.config.train import TrainConfig
from pnpscale.run.job import prepare
from pnpscale.system.errors import UserError
from pnpscale.system.journal import Follower, Journal
from pnpscale.system.storage import locate
from tests.harness import job


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("workers=14", "at least workers"),
        ("data.crop=16", "for segmentation"),
        ("sen.k_max_by_kind.mlp=2", "no kind 'mlp'"),
        ("sen.max_parameters=10", "starts at"),
    ],
)
def test_settings_that_cannot_work_are_refused(phantoms, tmp_path, argument, message):
    with pytest.raises(UserError, match=message):
        job(phantoms, tmp_path / "run", argument)
    assert not (tmp_path / "run").exists()


def test_missing_and_truncated_data_are_refused(phantoms, tmp_path):
    with pytest.raises(UserError, match=r"no dataset\.json"):
        job(tmp_path, tmp_path / "run")
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "val-000000.tar").write_bytes(b"")
    with pytest.raises(UserError, match=r"val-000000\.tar"):
        job(data, tmp_path / "run")


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml"])
def test_a_folder_of_other_files_is_left_alone(phantoms, tmp_path, name):
    (tmp_path / name).write_text("mine: 1")
    with pytest.raises(UserError, match=r"another run\.dir"):
        job(phantoms, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine: 1"]


def test_a_run_with_results_accepts_another_layout_but_not_another_experiment(phantoms, tmp_path):
    job(phantoms, tmp_path, "seed=5")
    job(phantoms, tmp_path)  # nothing to lose yet
    (tmp_path / "checkpoints").mkdir()
    job(phantoms, tmp_path, "workers=2", "zero.stage=3")
    with pytest.raises(UserError, match="seed: 0 → 1"):
        job(phantoms, tmp_path, "seed=1")


def test_the_learning_rate_warms_holds_and_decays(phantoms, tmp_path):
    run = job(
        phantoms,
        tmp_path,
        "train.steps=100",
        "train.warmup=0.1",
        "train.decay=0.2",
        "train.learning_rate=0.5",
    )
    assert [run.learning_rate(step) for step in (0, 9, 80, 90, 99)] == pytest.approx(
        [0.05, 0.5, 0.5, 0.25, 0.025]
    )
    assert [run.may_edit(step) for step in (9, 10, 80, 81)] == [False, True, True, False]


def test_a_journal_is_cut_back_to_the_checkpoint_even_after_half_a_line(tmp_path):
    path = locate(tmp_path / "metrics.jsonl")
    path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"st')
    follower = Follower(path)
    assert len(follower.new_records()) == 3
    journal = Journal(path, resumed_at=2, writes=True, copy_to=print)
    for record, seen in (({"step": 3, "again": True}, [{"step": 1}, {"step": 2}]), ({"step": 4}, [])):
        journal.add(record)
        journal.flush()
        assert follower.new_records() == [*seen, record]
        assert follower.new_records() == []


def test_a_runs_own_record_repeats_it(phantoms, tmp_path):
    first = job(phantoms, tmp_path, "sen.k_max_by_kind.gmlp=3", "band.epsilon_fn=0.2", "sen.kinds=[head]")
    (tmp_path / "checkpoints").mkdir()
    again = prepare(parse("train", TrainConfig, [f"config={tmp_path}/config.yaml"]), 0)
    assert (again.folder, again.architecture, again.config.band) == (
        first.folder,
        first.architecture,
        first.config.band,
    )
