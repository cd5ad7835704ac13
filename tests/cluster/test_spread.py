"""`pack`, `predict` and `evaluate` on a real Ray Data, against one process."""

import contextlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from pnpscale.cluster.connection import connected
from pnpscale.cluster.spread import RayWorkers
from pnpscale.config.cli import parse
from pnpscale.config.cluster import ClusterConfig
from pnpscale.config.deploy import EvaluateConfig, PredictConfig
from pnpscale.config.pack import PackConfig
from pnpscale.deploy.evaluate import evaluate
from pnpscale.deploy.predict import write_predictions
from pnpscale.packing.pack import pack
from pnpscale.system.errors import UserError
from tests.data.examples import picture, pictures, rows, two_classes, write_files
from tests.engine.test_volumes import scan, write
from tests.rows import clinic, write_table

pytestmark = pytest.mark.slow
COMMANDS = {
    "pack": (PackConfig, pack),
    "predict": (PredictConfig, write_predictions),
    "evaluate": (EvaluateConfig, evaluate),
}
_lifetime = contextlib.ExitStack()


def _connect():
    _lifetime.enter_context(connected(ClusterConfig(), 2, quiet=True))


def _run(command, keys, on_ray, fails_in=None):
    schema, action = COMMANDS[command]
    config = parse(command, schema, keys)
    with mock.patch(fails_in, side_effect=UserError("stopped")) if fails_in else contextlib.nullcontext():
        action(config, RayWorkers(config, "cpu", is_connected=True) if on_ray else None)


def _disconnect():
    _lifetime.close()


@pytest.fixture(scope="module")
def on_ray():
    """In a process of its own, since Ray's privacy settings must come before its import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _connect) as pool:
        yield lambda command, *keys, fails_in=None: pool.submit(_run, command, keys, True, fails_in).result()
        pool.submit(_disconnect).result()


def both(on_ray, folder, command, *keys):
    on_ray(command, *keys, f"out={folder}/spread")
    _run(command, [*keys, f"out={folder}/alone"], False)
    return folder / "spread", folder / "alone"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def masks(folder):
    files = pictures(f"images/{at}.png" for at in range(40))
    files |= {f"masks/{at}.png": np.digitize(picture(at), [120, 160]).astype(np.uint8) for at in range(40)}
    return f"source={write_files(folder, files)}", "task=segment", "questions=[1,2]", "size=24", "group=none"


def deep(folder):
    files = {name: image.astype(np.uint16) * 13 for name, image in two_classes().items()}
    return f"source={write_files(folder, files)}", "positive=ill", "size=80", "compress=true"


def table(folder):
    folder.mkdir()
    return f"source={write_table(folder / 'a.csv', clinic())}", "label_column=outcome", "positive=ill"


def volumes(folder):
    for at in range(8):
        for kind, array in zip(("imagesTr", "labelsTr"), scan(at), strict=True):
            write(folder / kind / f"ct{at}.nii.gz", array)
    return f"source={folder}", "task=segment", "group=none"


@pytest.mark.parametrize("source", [masks, deep, table, volumes])
def test_the_pack_is_the_same_to_the_byte(on_ray, tmp_path, source):
    spread, alone = both(on_ray, tmp_path, "pack", *source(tmp_path / "source"))
    assert contents(spread) == contents(alone)


def test_a_rerun_repeats_only_the_work_on_files_that_have_changed(on_ray, tmp_path):
    source, out = write_files(tmp_path / "source", two_classes(16)), tmp_path / "out"
    keys = f"source={source}", f"out={out}", "positive=ill", "size=16"

    def stopped():
        with pytest.raises(UserError, match="stopped"):
            on_ray("pack", *keys, fails_in="pnpscale.packing.pack.audit_page")
        return {path.name for path in out.rglob("*.tar")}, set(out.rglob("*.done"))

    shards, tasks = stopped()
    assert len(shards) == 4
    assert stopped() == (shards, tasks)
    write_files(Path(source), {"ill/3.png": picture(99)})
    assert 1 < len(stopped()[1] - tasks) < len(tasks) / 2
    on_ray("pack", *keys)
    _run("pack", [*keys, f"out={tmp_path}/alone"], False)
    assert contents(out) == contents(tmp_path / "alone")


@pytest.mark.parametrize("source", [masks, table])
def test_predict_and_evaluate_give_the_same(on_ray, one_rank, tmp_path, source):
    keys = source(tmp_path / "source")
    _run("pack", [*keys, f"out={tmp_path}/data"], False)
    model = f"model={one_rank.train(tmp_path / 'data', tmp_path / 'run', 'train.steps=4')}"
    spread, alone = both(
        on_ray, tmp_path / "answers", "predict", model, keys[0], f"explain={source is table}"
    )
    assert contents(spread).keys() == contents(alone).keys()
    assert all(
        contents(spread)[name] == own for name, own in contents(alone).items() if name.endswith(".png")
    )
    assert len(contents(alone)) > 2  # with masks or contributions
    assert_alike(*(rows(folder / "predictions.csv") for folder in (spread, alone)))

    # In another pack, the cases that it has met must be looked for.
    _run("pack", [*keys, f"out={tmp_path}/other", "seed=1"], False)
    spread, alone = both(
        on_ray, tmp_path / "figures", "evaluate", model, f"data.path={tmp_path}/other", "split=all"
    )
    assert_alike(*(rows(folder / "cases.csv") for folder in (spread, alone)))
    assert_alike(*(json.loads((folder / "metrics.json").read_text()) for folder in (spread, alone)))


def assert_alike(first, second):
    """Up to rounding, which the number of threads changes."""
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list):
        for pair in zip(first, second, strict=True):
            assert_alike(*pair)
    elif first != second:
        assert float(first) == pytest.approx(float(second), abs=1e-5)
