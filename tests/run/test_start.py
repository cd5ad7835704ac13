"""Starting from an earlier run or from a timm network. Nothing is downloaded."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import pnpscale
from pnpscale.config.deploy import ExportConfig
from pnpscale.deploy.bundle import load_bundle
from pnpscale.deploy.export import export
from pnpscale.engine.feed import starting_snapshot
from pnpscale.model import backbones
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.harness import SHORT, edits_made, job, losses, model_of, random_batch, summary

STORED = Path(__file__).parents[1] / "stored"
WIDTHS = "model.stem_width=16", "model.token_width=null"


@pytest.mark.parametrize("keys", [[], ["sen=fixed", "sen.k_max=5"], ["model.depth=4", "sen.start_depth=4"]])
def test_a_run_begins_as_the_model_that_it_continues_however_much_it_adds(tmp_path, keys):
    run = job(STORED / "1/data", tmp_path, f"init={STORED}/2/classify", *WIDTHS, *keys)
    old, new = load_bundle(locate(STORED / "2/classify")).model, model_of(starting_snapshot(run))
    batch = random_batch(old.architecture, 3)
    torch.testing.assert_close(new(batch).logits, old(batch).logits)
    assert not keys or run.architecture.parameters > old.architecture.parameters


def test_a_relative_path_means_the_same_in_a_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    run = job("1/data", tmp_path, "init=2/classify", *WIDTHS)
    monkeypatch.chdir(tmp_path)
    assert starting_snapshot(run).read("down0.gate", "value").ne(1).all()


def test_a_segmenter_lends_all_but_its_decoder_to_a_classifier(tmp_path):
    parts = job(STORED / "1/data", tmp_path, f"init={STORED}/1/segment", "task=classify", *WIDTHS).start.parts
    assert {"head", "bias"} <= set(parts["new"])
    assert {"down0", "projection", "position"} <= set(parts["carried"])


@pytest.mark.parametrize(
    ("command", "keys", "message"),
    [
        ("train", ["freeze=true"], "needs weights to keep"),
        ("train", ["init=nowhere"], "not a finished run"),
        ("train", [f"init={STORED}/2/classify", "model.token_width=333"], "cannot change"),
        ("train", ["model.backbone_file=x.pt"], "needs the network's name"),
        ("pretrain", ["sen=semantic"], "needs labels"),
        ("pretrain", ["train.accumulation=2"], "must be 1"),
    ],
)
def test_a_mistake_is_found_before_training(phantoms, tmp_path, command, keys, message):
    with pytest.raises(UserError, match=message):
        job(phantoms, tmp_path, *keys, command=command)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A small ResNet whose BatchNorm statistics are not the initial ones, and the keys that load it."""
    import timm

    torch.manual_seed(0)
    network, file = timm.create_model("test_resnet"), tmp_path_factory.mktemp("timm") / "weights.safetensors"
    network(3 * torch.randn(8, 3, 32, 32) + 1)
    safetensors.torch.save_file(network.state_dict(), file)
    return network.eval(), ["model.backbone=test_resnet", f"model.backbone_file={file}"]


@pytest.mark.slow
def test_a_backbone_starts_as_its_file_says(backbone, phantoms, tmp_path):
    network, keys = backbone
    model, images = model_of(starting_snapshot(job(phantoms, tmp_path, *keys))), torch.randn(2, 32, 32, 1)
    expected = network.forward_features(images.permute(0, 3, 1, 2).expand(-1, 3, -1, -1))
    torch.testing.assert_close(
        backbones.feature_maps(model.backbone, images)[-1], expected.permute(0, 2, 3, 1), atol=1e-4, rtol=1e-4
    )
    for wrong, message in (
        ("model.backbone=resnet10t", "cannot be loaded"),
        ("model.backbone=a/b.pt", "not the name"),
    ):
        with pytest.raises(UserError, match=message):
            job(phantoms, tmp_path / "other", *keys, wrong)


@pytest.mark.slow
@pytest.mark.parametrize("own", [["task=segment"], ["freeze=true", "sen.kinds=[projection]"]])
def test_a_backbone_trains_alike_on_any_workers_and_its_bundle_stands_alone(
    backbone, one_rank, two_ranks, phantoms, tmp_path, own
):
    network, keys = backbone
    run = *SHORT, *keys, *own
    first = one_rank.train(phantoms, tmp_path / "one", *run)
    second = two_ranks.train(phantoms, tmp_path / "two", *run, "zero.stage=3")
    assert edits_made(first) == edits_made(second) != []
    assert losses(first) == pytest.approx(losses(second), abs=1e-4)
    weights = safetensors.torch.load_file(second / "model/weights.safetensors")
    assert torch.equal(weights["backbone.bn1.running_var"], network.bn1.running_var)
    assert torch.equal(weights["backbone.bn1.weight"], network.bn1.weight) == ("freeze=true" in own)
    assert summary(second)["start"]["carried"] == ["backbone"]
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 1), dtype=np.uint8)
    scores = [
        [answer.probability for answer in pnpscale.load(each).predict(images)] for each in (first, second)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    if "task=segment" in own:  # which uses every feature map
        export(ExportConfig(model=str(first), out=str(tmp_path)))
        pixels = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})[0]
        assert pixels.max((1, 2)) == pytest.approx(scores[0], abs=1e-4)
