import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import pnpscale
from pnpscale.config.cli import parse, run_command
from pnpscale.config.pack import PackConfig
from pnpscale.config.pretrain import PretrainConfig
from pnpscale.config.train import TrainConfig
from pnpscale.system.errors import UserError


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.step=5", "Did you mean train.steps"),
        ("wokers=2", "Did you mean workers"),
        ("batch_size=8", "Did you mean train.batch_size"),
        ("Zero.Stage=2", "Did you mean zero.stage"),
        ("zero.stage=4", "one of 1, 2, 3"),
        ("sen=fixd", "one of fixed, gradient, semantic"),
        ("sen.kinds=[gmlp,atention]", "one of tokenizer"),
        ("workers=two", "workers=two"),
        ("workers=0", "at least 1"),
        ("band.epsilon=5", "below 0.5"),
        ("train.learning_rate=nan", "above 0"),
        ("pneumonia", "key=value"),
    ],
)
def test_a_mistake_names_its_fix(argument, message):
    with pytest.raises(UserError, match=message):
        parse("train", TrainConfig, [argument])


def test_presets_and_keys_combine():
    sen = parse("train", TrainConfig, ["sen=fixed", "sen.k_max=3", "sen.k_max_by_kind.gmlp=9"]).sen
    assert (sen.rule, sen.k_max, sen.k_max_by_kind) == ("none", 3, {"gmlp": 9})


@pytest.mark.parametrize(
    "text", ["my scans (2), été", r"person\d+_[a-z]+|(?:A-)?IM", "a=b", "it's $5\\", "007", "s3://b/k?x"]
)
def test_text_stays_as_typed(text):
    config = parse("pack", PackConfig, [f"source={text}", "out=o", "positive=[2, 03,no tumor]"])
    assert (config.source, config.positive) == (text, ["2", "03", "no tumor"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "key"), [("pack", "positive="), ("train", "sen.k_max=8"), ("predict", "model=")]
)
def test_commands_have_help_and_fail_without_a_traceback(command, key):
    def run(argument):
        return subprocess.run(
            [sys.executable, "-m", f"pnpscale.{command}", argument], capture_output=True, text=True
        )

    assert key in run("--help").stdout
    mistake = run("nonsense=1")
    assert mistake.returncode == 1
    assert mistake.stderr.startswith("error: Unknown key 'nonsense'")


def test_a_config_file_gives_way_to_the_command_line(tmp_path):
    (tmp_path / "a b.yaml").write_text(
        "seed: 3\nsen: {rule: post, k_max: 5}\ntrain.learning_rate: 2e-4\nworkers: 2\n"
    )
    config = parse("train", TrainConfig, ["workers=4", f"config={tmp_path}/a b.yaml", "sen=fixed"])
    assert (config.seed, config.sen.k_max, config.train.learning_rate) == (3, 5, 2e-4)
    assert (config.workers, config.sen.rule) == (4, "none")


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "not YAML"), ("", "no keys"), ("sed: 1", "seed"), ("seed:", "no value")]
)
def test_a_faulty_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse("train", TrainConfig, [f"config={tmp_path}/c.yaml"])


def test_null_unsets_a_key_unless_it_is_quoted():
    config = parse("train", TrainConfig, ["wandb.project=null", "run.dir=NULL", "wandb.group='null'"])
    assert (config.wandb.project, config.run.dir, config.wandb.group) == (None, None, "null")
    with pytest.raises(UserError, match="out needs a value"):
        parse("pack", PackConfig, ["source=a", "out=null"])


def test_hydras_prefixes_interpolation_and_a_users_own_preset(tmp_path, monkeypatch):
    (tmp_path / "preset").mkdir()
    (tmp_path / "preset/mine.yaml").write_text("# @package _global_\nworkers: 3\n")
    monkeypatch.setenv("SITE", "north wing")
    keys = [
        "preset=mine",
        "+seed=4",
        "++train.steps=${seed}",
        "run.dir=runs/${oc.env:SITE} (${seed})",
        r"init=\${x}",
    ]
    config = parse("train", TrainConfig, keys, tmp_path)
    assert (config.workers, config.train.steps, config.run.dir, config.init) == (
        3,
        4,
        "runs/north wing (4)",
        "${x}",
    )


def test_a_sweep_gives_each_job_its_own_folder(monkeypatch, capsys):
    seen = []
    monkeypatch.setattr(
        sys,
        "argv",
        ["", "-m", "seed=range(2)", "sen=fixed,gradient", "run.dir=my runs (1)", "sen.kinds=[gmlp,head]"],
    )
    run_command("train", TrainConfig, seen.append)
    assert [(each.seed, each.sen.rule) for each in seen] == [
        (0, "none"),
        (0, "payoff"),
        (1, "none"),
        (1, "payoff"),
    ]
    assert [each.run.dir for each in seen] == [f"my runs (1)/{number}" for number in range(4)]
    assert seen[0].sen.kinds == ["gmlp", "head"]
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["", "seed=7", "--cfg", "job", "workers=2"])
    run_command("train", TrainConfig, seen.append)
    assert (yaml.safe_load(capsys.readouterr().out)["seed"], len(seen)) == (7, 4)


def test_pretrain_has_no_band():
    with pytest.raises(UserError, match="Unknown key"):
        parse("pretrain", PretrainConfig, ["band.epsilon=0.1"])


def test_the_package_lists_its_commands(capsys):
    runpy.run_module("pnpscale")
    shown = capsys.readouterr().out
    assert pnpscale.__version__ in shown
    assert all(f"  {file.stem} " in shown for file in Path(pnpscale.__file__).parent.glob("[!_]*.py"))
