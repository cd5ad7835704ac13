"""What a study does, with results made up in place of training."""

import io
import json

import numpy as np
import pytest

from pnpscale.config.cli import parse
from pnpscale.config.study import StudyConfig
from pnpscale.config.train import TrainConfig
from pnpscale.studies.plan import baseline, planned
from pnpscale.studies.report import write_study
from pnpscale.studies.search import may_be_stopped, space_of
from pnpscale.system.errors import UserError
from pnpscale.system.storage import write_json, write_whole
from tests.harness import job


def study(phantoms, folder, *keys):
    config = parse(
        "study", StudyConfig, [f"data.path={phantoms}", f"run.dir={folder}", "model.backbone=none", *keys]
    )
    return planned(config, baseline(config), "CPU")


def pretend(error_of):
    """Stands in for the workers. `error_of` gives a config's error, or None for a run that diverges."""

    def run_trials(trials):
        assert len({trial.folder for trial in trials}) == len(trials)  # or two workers would share a folder
        for trial in (trial for trial in trials if trial.status == "pending"):
            own, random = trial.job(), np.random.default_rng(list(trial.folder.name.encode()))
            if (error := error_of(own.config)) is None:
                trial.end("diverged", "<b>")
                continue
            ungated = own.architecture.with_groups({}).parameters
            size, file = ungated + own.config.sen.k_max * 1000, io.BytesIO()
            np.savez(file, val=random.normal(error, 0.002, 45), test=random.normal(error, 0.002, 33))
            write_whole(trial.folder / "errors.npz", file.getvalue())
            layers = {"head": {"active": 3, "dormant": 1, "groups": {"semantic": [2, 1, -0.1]}}}
            costs = {"parameters": size, "train_flops": (size - ungated) * own.steps, "train_seconds": 1}
            write_json(trial.folder / "summary.json", costs | {"layers": layers, "val": {"loss": error}})
            line = {"step": own.steps, "sen_loss": error, **costs}
            write_whole(trial.folder / "metrics.jsonl", json.dumps(line).encode() + b"\n")

    return run_trials


WORLDS = {
    "capacity-limited": lambda config: 0.1 + 0.5 / config.sen.k_max**0.5,
    "data-limited": lambda config: 0.1 / config.data.train_fraction,
    "saturated": lambda config: 0.1,
    # Every model gains from a rate 9 times as high, which must not count for the larger ones.
    "optimization-limited": lambda config: (
        None
        if config.train.learning_rate > 0.05
        else 0.1 + 0.05 * abs(np.log(config.train.learning_rate / 0.045))
    ),
}


@pytest.mark.parametrize("expected", WORLDS)
def test_each_lever_is_judged_by_itself(phantoms, tmp_path, expected):
    claim, _ = study(phantoms, tmp_path, "train.steps=100", "sen=fixed", "sen.k_max=2", "study.seeds=3")
    claim.run(pretend(WORLDS[expected]))
    result = claim.conclude()
    assert (result["verdict"], len(result["limits"])) == (expected, expected != "saturated")
    assert claim.arms["longer"][0].config.train.steps == 800
    assert not {trial.seed for trial in claim.tuning["baseline"].values()} & set(claim.seeds)
    assert claim.arms["fixed2"] == claim.arms["tuned"]
    if expected == "optimization-limited":
        assert claim.arms["fixed16"][0].config.train.learning_rate == pytest.approx(0.045)
        assert "3 diverged" in write_study(claim)
        assert "diverged: &lt;b&gt;" in (tmp_path / "report.html").read_text()


def test_what_no_rung_changes_does_not_hide_a_larger_model(phantoms, tmp_path):
    keys = "train.steps=9", "sen=fixed", "sen.k_max=1", "study.ladder=[2]", "model.token_width=512"
    claim, _ = study(phantoms, tmp_path, *keys)
    claim.run(pretend(WORLDS["capacity-limited"]))
    result = claim.conclude()
    assert result["parameters"]["fixed2"] < 1.2 * result["parameters"]["tuned"]
    assert result["verdict"] == "capacity-limited"


def test_default_steps_shrink_to_the_budget_and_stay_so(phantoms, tmp_path):
    longer = "train.optimizer=adamw"
    claim, text = study(phantoms, tmp_path, "study.hours=1", longer)
    assert 100 < claim.base.steps < job(phantoms, tmp_path / ".run", "train.batch_size=64", longer).steps
    assert sum(trial.expected_seconds("CPU") for trial in claim.preview()) < 3600
    assert "raise study.hours" in text
    (tmp_path / "trials").mkdir()
    assert study(phantoms, tmp_path, "study.hours=50", longer)[0].base.steps == claim.base.steps
    with pytest.raises(UserError, match=r"study.smallest_effect: 0.01 → 0.001"):
        study(phantoms, tmp_path, "study.smallest_effect=0.001")
    with pytest.raises(UserError, match=r"Raise study\.hours"):
        study(phantoms, tmp_path / "other", "train.steps=100000")


def test_a_search_space_is_typed_and_checked():
    def space(text):
        return space_of(parse("study", StudyConfig, ["study.space=[]", f"study.also=[{text}]"]).study)

    assert space("model.depth=1|2, train.learning_rate=1e-4..1e-2, data.path=../a|../b") == {
        "model.depth": [1, 2],
        "train.learning_rate": (1e-4, 1e-2),
        "data.path": ["../a", "../b"],
    }
    for mistake in ("sen.kmax=1|2", "sen.k_max=0|2", "sen.k_max=8..2", "workers=1|2", "sen=fixed|gradient"):
        with pytest.raises(UserError):
            space(mistake)


def test_the_best_config_pays_for_its_flops_and_train_takes_it(phantoms, tmp_path):
    search, _ = study(
        phantoms, tmp_path, "study=search", "train.steps=50", "sen.k_max_by_kind.gmlp=3", "sen.kinds=[head]"
    )
    pretend(lambda config: {1: 0.3, 2: 0.2, 4: 0.25, 16: 0.199}[config.sen.k_max])(
        [search.add({"sen.k_max": k}) for k in (1, 2, 4, 16)]
    )
    assert search.conclude()["best"] == "config1"
    assert "config2" not in search.conclude()["frontier"]
    config = parse("train", TrainConfig, [f"config={tmp_path}/best.yaml"])
    assert (config.sen, config.train, config.data) == tuple(
        getattr(search.trials[1].config, name) for name in ("sen", "train", "data")
    )
    assert config.run.dir is None


def test_a_trial_is_not_stopped_before_it_has_grown_or_just_after(phantoms, tmp_path):
    run = job(phantoms, tmp_path, "train.steps=300")
    for grown, stoppable in ((100, [120, 240]), (110, [240]), (30, [60, 120, 240])):
        (tmp_path / "edits.jsonl").write_text(json.dumps({"step": grown, "action": "grow"}) + "\n")
        assert [step for step in range(10, 301, 10) if may_be_stopped(run, step)] == stoppable
