"""Fine-tuning the encoder before it is frozen."""

import dataclasses

import numpy as np
import pytest
import torch

from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset, Split
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.deploy.bundle import load_bundle
from pnpscale.model.encoder import Encoder
from pnpscale.run import defaults
from pnpscale.run.encoder_tuning import tuned
from pnpscale.studies.trials import changed
from pnpscale.system.devices import CPU
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.harness import job


def striped(seed, count=64):
    """Noise, in every other image of which one quarter has faint stripes."""
    random = np.random.default_rng(seed)
    quarters = (
        np.eye(4, dtype=np.uint8)[random.integers(4, size=count)] * np.uint8(np.arange(count) % 2)[:, None]
    )
    masks = quarters.reshape(count, 2, 2).repeat(8, 1).repeat(8, 2)
    images = random.integers(0, 160, masks.shape) + masks * 90 * (np.arange(16) % 2)
    return images.astype(np.uint8)[..., None], masks


def packed(folder, **seeds):
    splits = {
        name: [
            Sample(f"{seed}-{at}", image, at % 2, 64 * seed + at, mask)
            for at, (image, mask) in enumerate(zip(*striped(seed), strict=True))
        ]
        for name, seed in ({"train": 0, "val": 1, "calibration": 2, "test": 3} | seeds).items()
    }
    write_dataset(locate(folder), "segment", ["striped"], splits).commit()
    return folder


def encoder_of(run):
    run.encoding.load(CPU, torch.float32)
    return run.start.inputs[0].module


def tuned_encoder(run, epochs, device=CPU):
    """In this process, from a job that has no fine-tuning."""
    encoder, run.config.model.tuning_epochs = encoder_of(run), epochs
    return Encoder(encoder.plan, tuned(encoder, run.start, run.training_reader(), device))


def weights_of(encoder):
    return torch.cat([tensor.flatten() for tensor in encoder.parameters()])


def test_only_the_training_cases_that_a_run_may_use_shape_the_encoder(tiny, tmp_path):
    def weights(name, *keys, **seeds):
        data = packed(tmp_path / name, **seeds)
        run = job(data, tmp_path / f"{name}-run", *tiny, "task=classify", "model.tokens=4", *keys)
        return weights_of(tuned_encoder(run, 1))

    first = weights("first")
    assert torch.equal(weights("held_out", val=4, calibration=5, test=6), first)
    assert not torch.equal(weights("train", train=7), first)
    assert not torch.equal(weights("shuffled", "data.shuffle_labels=true"), first)


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_tuned_features_tell_the_classes_of_new_images_further_apart(tiny, tmp_path, task):
    data, (images, masks) = packed(tmp_path / "data"), striped(9, 200)
    plain = (f"augment.{key}=0" for key in ("rotation", "zoom", "shift"))
    run = job(data, tmp_path / "run", *tiny, *plain, f"task={task}", "model.tokens=4")

    def distance(encoder):
        features = encoder(torch.from_numpy(images) / 255).flatten(0, 1)
        is_p = torch.from_numpy(masks[:, ::8, ::8].reshape(len(features), -1).any(1))
        return ((features[is_p].mean(0) - features[~is_p].mean(0)) / features.std(0)).square().mean()

    assert 1.5 * distance(encoder_of(run)) < distance(tuned_encoder(run, 20))


@pytest.mark.slow
def test_the_model_has_the_tuned_encoder_and_a_shared_cache_mixes_no_runs_up(one_rank, tiny, tmp_path):
    data, cache = packed(tmp_path / "data"), f"run.cache={tmp_path}/cache"
    keys = *tiny, "task=classify", "model.tokens=4", "train.steps=2", cache
    folder = one_rank.train(data, tmp_path / "run", *keys, "model.tuning_epochs=1")
    saved = weights_of(load_bundle(locate(folder)).inputs[0].module)
    (folder / "summary.json").unlink()
    assert torch.equal(weights_of(encoder_of(job(data, folder, *keys))), saved)
    for name, own in {"frozen": [], "half": ["model.tuning_epochs=1", "data.train_fraction=0.5"]}.items():
        assert not torch.equal(weights_of(encoder_of(job(data, tmp_path / name, *keys, *own))), saved)


@pytest.mark.parametrize(
    ("cases", "device", "keys", "epochs"),
    [
        (4000, "cuda", {}, 6),
        (10**6, "cuda", {}, 0.5),
        (4000, "cuda", {"task": "segment"}, 6),
        (300, "cuda", {}, 0),
        (4000, "cpu", {}, 0),
        (4000, "cuda", {"train.steps": 25}, 0.1),
        (4000, "cuda", {"data.label_fraction": 0.05}, 0),
        (4000, "cuda", {"folds": 5}, 0),
        (4000, "cuda", {"freeze": True}, 0),
        (4000, "cuda", {"model.backbone": "frozen:test_vit"}, 0),
    ],
)
def test_the_default_follows_data_and_hardware_and_a_resume_keeps_it(
    phantoms, monkeypatch, cases, device, keys, epochs
):
    monkeypatch.setattr(defaults, "choose_device", lambda _: torch.device(device))
    dataset = dataclasses.replace(Dataset.open(phantoms), splits={"train": Split([], [cases, 0, 0, 0])})
    given = {"data.path": str(phantoms), "model.backbone_file": "weights", "folds": 1} | keys
    defaults.fill_defaults(config := changed(TrainConfig(), given), dataset, {})
    assert config.model.tuning_epochs == epochs
    earlier = {"model.backbone": config.model.backbone, "folds": 1}
    for recorded, kept in (({}, 0), ({"model.tuning_epochs": 1.5}, 1.5)):
        defaults.fill_defaults(config := changed(TrainConfig(), given), dataset, earlier | recorded)
        assert config.model.tuning_epochs == kept


def test_it_is_refused_with_folds_or_without_an_encoder(phantoms, tiny, tmp_path):
    with pytest.raises(UserError, match="Set folds=1"):
        job(phantoms, tmp_path, *tiny, "model.tuning_epochs=1", "folds=2")
    with pytest.raises(UserError, match="with a frozen: backbone"):
        job(phantoms, tmp_path, "model.tuning_epochs=1")
