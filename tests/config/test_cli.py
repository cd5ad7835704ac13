import subprocess
import sys

import pytest

from pnpscale.config.cli import parse
from pnpscale.config.pack import PackConfig
from pnpscale.config.train import TrainConfig
from pnpscale.errors import UserError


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
    "text", ["my scans (2), été", r"person\d+_[a-z]+|(?:A-)?IM", "a=b", "${HOME}", "007", "s3://b/k?x"]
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
