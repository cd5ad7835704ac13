"""The default for small sets of images: a frozen vision transformer, and an ensemble of folds."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional

import pnpscale
from pnpscale.band import certify
from pnpscale.config.cli import parse
from pnpscale.config.deploy import CalibrateConfig, ExportConfig
from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.data.folds import POOLED, Fold, fold_of_each
from pnpscale.data.record_cache import RecordCache
from pnpscale.deploy.bundle import load_bundle
from pnpscale.deploy.calibrate import calibrate
from pnpscale.deploy.export import export
from pnpscale.model import encoder
from pnpscale.run import defaults
from pnpscale.run.saved_settings import earlier_settings
from pnpscale.system.storage import locate
from tests.data.examples import pack_files, pictures, two_classes
from tests.harness import SHORT, losses, reader_of, summary


@pytest.fixture(scope="module")
def ensemble(one_rank, phantoms, tiny, tmp_path_factory):
    return one_rank.train(
        phantoms, tmp_path_factory.mktemp("folds"), *tiny, *SHORT, "folds=3", "run.report=true"
    )


def images_of(data, split):
    reader = reader_of(Dataset.open(data), split)
    return reader.read(np.arange(len(reader)))


def test_gated_units_compute_what_timms_blocks_do(tiny):
    file, plan = tiny[1].partition("=")[2], encoder.plan_for("test_vit", [40, 60], 24, dense=True)
    network = timm.create_model(
        "test_vit", img_size=plan.shape, pretrained=True, pretrained_cfg_overlay={"file": file}
    )
    images, weights = torch.rand(3, *plan.shape, 3), encoder.converted(plan, file)
    ours = encoder.Encoder(plan, weights | {"statistics": torch.tensor([[0.0], [1.0]])})
    pixels = ((images - weights["pixels"][0]) / weights["pixels"][1]).permute(0, 3, 1, 2)
    maps = network.forward_intermediates(pixels, plan.taps, output_fmt="NLC", intermediates_only=True)
    torch.testing.assert_close(
        ours(images),
        torch.cat([functional.layer_norm(each, each.shape[2:]) for each in maps], 2),
        atol=0.05,
        rtol=0,
    )
    assert plan.shape == [64, 96]


def test_a_cache_returns_what_was_put_and_nothing_that_is_torn(tmp_path):
    cache, found = RecordCache("a", tmp_path), np.empty((2, 3), np.float16)
    cache.put(-1, 7, np.full((2, 3), 5, np.float16))
    assert [cache.get(view, case, found) for view, case in ((-1, 6), (-1, 8), (0, 7), (-1, 7))] == [
        False
    ] * 3 + [True]
    assert (found == 5).all()
    with (tmp_path / "pnpscale-a-view-1").open("r+b") as file:
        file.seek(-6, 2)
        file.write(b"x")
    assert not cache.get(-1, 7, found)


def test_folds_divide_patients_and_classes_evenly(tmp_path):
    names = (
        f"{'ill' if at < 20 else 'well'}/patient{at}_{view}.png"
        for at in range(60)
        for view in range(1 + at % 3)
    )
    dataset = pack_files(tmp_path, pictures(names), positive=["ill"])[0]
    index, folds = np.concatenate(list(map(dataset.index, POOLED))), fold_of_each(dataset, 5, 0)
    assert all(len(set(folds[index["group"] == group])) == 1 for group in index["group"])
    assert np.ptp([len(set(index["group"][(folds == at) & (index["label"] == 1)])) for at in range(5)]) <= 1
    fold, whole = (
        Fold.of(dataset, train=(POOLED, folds != 2)),
        np.concatenate([images_of(dataset.root, split)["images"] for split in POOLED]),
    )
    reader = reader_of(fold, "train")
    np.testing.assert_array_equal(reader.read(np.arange(len(reader)))["images"], whole[folds != 2])


def test_the_defaults_follow_the_data_and_a_resume_keeps_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    dataset, config = pack_files(tmp_path, two_classes(20), positive=["ill"])[0], TrainConfig()
    config.data.path = str(dataset.root)
    defaults.fill_defaults(config, dataset, {})
    assert (config.model.backbone, config.folds) == ("none", 5)
    assert "learns its own tokenizer" in capsys.readouterr().out
    earlier = earlier_settings(locate(Path(__file__).parents[1] / "stored/3/stopped/config.yaml"))
    defaults.fill_defaults(config := TrainConfig(), dataset, earlier)
    assert (config.model.backbone, config.folds) == ("none", 1)


@pytest.mark.slow
def test_the_band_comes_from_models_that_have_not_seen_their_cases(ensemble, phantoms):
    bundle, pooled = load_bundle(locate(ensemble)), [images_of(phantoms, split) for split in POOLED]
    images, labels = (np.concatenate([each[name] for each in pooled]) for name in ("images", "labels"))
    batch, folds = {"images": torch.from_numpy(images) / 255}, fold_of_each(Dataset.open(phantoms), 3, 0)
    with torch.no_grad():
        logits = torch.stack(
            [bundle.task.scorer(member, bundle.inputs)(batch).logits[:, 0] for member in bundle.model.members]
        )
    expected, band = (
        certify(logits[folds, range(len(folds))].sigmoid()[labels < 2], labels[labels < 2]),
        bundle.safeguards.band,
    )
    assert (band.lower, band.upper, band.folds) == pytest.approx(
        (expected.lower, expected.upper, 3), abs=1e-4
    )
    answers = pnpscale.load(ensemble).predict(images[:9])
    assert [each.probability for each in answers] == pytest.approx(
        logits.mean(0)[:9].sigmoid().tolist(), abs=1e-5
    )
    assert summary(ensemble)["out_of_fold"]["cases"] == len(images)
    assert len({tuple(losses(ensemble / "folds" / str(at))) for at in range(3)}) == 3


@pytest.mark.slow
def test_an_ensemble_recalibrates_exports_and_can_be_started_from(ensemble, one_rank, phantoms, tmp_path):
    keys = [f"model={ensemble}", f"data.path={phantoms}", f"out={tmp_path}/new", "band.epsilon=0.3"]
    calibrate(parse("calibrate", CalibrateConfig, keys))
    before, after = (pnpscale.load(path) for path in (ensemble, tmp_path / "new"))
    assert (after.band.folds, after.band.negatives) == (3, before.band.negatives)
    assert after.band.upper - after.band.lower < before.band.upper - before.band.lower
    export(ExportConfig(f"{tmp_path}/new", f"{tmp_path}/m.onnx"))  # which compares the two
    result = summary(
        one_rank.train(phantoms, tmp_path / "more", f"init={ensemble}", "train.steps=2", "task=segment")
    )
    assert "gmlp0" in result["start"]["carried"]
    assert result["left_out"]["calibration"] == 181


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["folds=1"], ["task=segment", "data.crop=24", "augment.views=2"]])
def test_neither_the_cache_nor_the_workers_change_results(
    one_rank, two_ranks, phantoms, tiny, tmp_path, keys
):
    keys = *tiny, *keys, "train.steps=3", "sen.interval=3", f"run.cache={tmp_path}/cache"
    first = one_rank.train(phantoms, tmp_path / "cold", *keys)
    assert losses(two_ranks.train(phantoms, tmp_path / "warm", *keys)) == pytest.approx(
        losses(first), abs=1e-4
    )
    cases = images_of(phantoms, "test")
    assert pnpscale.load(first).predict(cases["images"][:2])[0].probability > 0
