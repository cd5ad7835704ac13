"""These run on a GPU where there is one, and otherwise on the pretend one."""

import contextlib
import dataclasses
import gc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import pnpscale
from pnpscale.config.band import BandConfig
from pnpscale.config.deploy import CalibrateConfig, PackedData
from pnpscale.data.dataset import Dataset
from pnpscale.deploy.bundle import load_bundle
from pnpscale.engine import checkpoints
from pnpscale.engine.trainer import Trainer
from pnpscale.inputs.combined import Inputs
from pnpscale.model.snapshot import first_snapshot
from pnpscale.sen.edits import Edit, edited
from pnpscale.system import ranks
from pnpscale.system.storage import locate
from tests.engine.test_zero import steps, through_edits
from tests.harness import SHORT, Ranks, architecture, config, edits_made, job, losses, reader_of, summary
from tests.pretend_gpu import card
from tests.run.test_encoder_tuning import tuned_encoder
from tests.sen.test_edits import random_edits

pytestmark = [pytest.mark.slow, pytest.mark.cuda]
REAL = torch.cuda.is_available()
TASKS = {
    "classify": ("train", ["loss.kind=band"]),
    "segment": ("train", ["task=segment", "band.epsilon=0.2"]),
    "pretrain": ("pretrain", ["ssl.crops=1", "ssl.collapse_below=0", "train.batch_size=65"]),
}
BRIEF = *SHORT, "sen.utility_samples=13", "sen.prune_below=0.5"


@pytest.fixture(scope="module")
def gpu_rank(tmp_path_factory):
    with Ranks(1, tmp_path_factory.mktemp("ranks"), gpu=0 if REAL else "pretend") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def on_cpu(one_rank, phantoms, tmp_path_factory):
    return {
        task: one_rank.train(phantoms, tmp_path_factory.mktemp("run"), *BRIEF, *keys, command=command)
        for task, (command, keys) in TASKS.items()
    }


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_run_follows_a_cpu_run_through_an_edit_to_its_model(
    gpu_rank, on_cpu, phantoms, tmp_path, task, stage
):
    command, keys = TASKS[task]
    run = *BRIEF, *keys, f"zero.stage={stage}", f"run.report={stage == 1}"
    gpu_rank.train(phantoms, tmp_path, *run, command=command)
    assert edits_made(tmp_path) == edits_made(on_cpu[task]) != []
    assert losses(tmp_path) == pytest.approx(losses(on_cpu[task]), abs=1e-3)
    assert summary(tmp_path)["val"].get("auc") == pytest.approx(
        summary(on_cpu[task])["val"].get("auc"), abs=0.01
    )
    assert (tmp_path / "model/model.json").exists()


@pytest.mark.parametrize(("command", "keys"), [("train", []), ("pretrain", ["ssl=dino-koleo"])])
def test_mixed_rows_in_bf16_follow_a_cpu_run(gpu_rank, one_rank, tmp_path, command, keys):
    data, run = Path(__file__).parents[1] / "stored/3/data", [*BRIEF, *keys, "train.steps=3"]
    exact = losses(one_rank.train(data, tmp_path / "cpu", *run, command=command))
    rounded = losses(gpu_rank.train(data, tmp_path / "gpu", *run, "precision=bf16", command=command))
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("keys", [["folds=2"], ["task=segment", "band.epsilon=0.2"]])
def test_a_frozen_backbone_follows_a_cpu_run(gpu_rank, one_rank, phantoms, tiny, tmp_path, keys):
    run = *tiny, *keys, "train.steps=3", "sen.interval=3"
    cpu, gpu = (
        one_rank.train(phantoms, tmp_path / "cpu", *run),
        gpu_rank.train(phantoms, tmp_path / "gpu", *run),
    )
    assert summary(gpu)["test"]["loss"] == pytest.approx(summary(cpu)["test"]["loss"], abs=2e-3)


def tuned_features(*arguments):
    """With the most memory that the pretend card held."""
    card.peak = card.allocated
    encoder = tuned_encoder(job(*arguments), 0.2, ranks.device())
    images = torch.rand(4, 32, 32, 1, generator=torch.Generator().manual_seed(0))
    return encoder(images).numpy(), card.peak - card.allocated


def test_fine_tuning_follows_a_cpu_run(gpu_rank, one_rank, phantoms, tiny, tmp_path):
    keys = *tiny, "model.tokens=4"
    expected, _ = one_rank.run(tuned_features, phantoms, tmp_path / "cpu", *keys)[0]
    found, peak = gpu_rank.run(tuned_features, phantoms, tmp_path / "gpu", *keys)[0]
    rounded, _ = gpu_rank.run(tuned_features, phantoms, tmp_path / "bf16", *keys, "precision=bf16")[0]
    assert found == pytest.approx(expected, abs=0.05)
    assert 0 < np.abs(rounded - expected).mean() < 0.05
    assert REAL or peak


@pytest.mark.skipif(not REAL, reason="only a real GPU compiles")
def test_a_compiled_run_follows_a_cpu_run_through_an_edit(gpu_rank, on_cpu, phantoms, tmp_path):
    gpu_rank.train(phantoms, tmp_path, *BRIEF, *TASKS["classify"][1], "train.compile=true")
    assert gpu_rank.run(compiled_graphs)[0]
    assert edits_made(tmp_path) == edits_made(on_cpu["classify"]) != []
    assert losses(tmp_path) == pytest.approx(losses(on_cpu["classify"]), abs=1e-3)


def compiled_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_edits_give_the_same_tensors(gpu_rank, one_rank, stage):
    plans = random_edits(architecture(), np.random.default_rng(stage), 2)
    cpu, gpu = (ranks.run(through_edits, architecture(), plans, stage)[0] for ranks in (one_rank, gpu_rank))
    for key, tensor in cpu.items():
        np.testing.assert_allclose(gpu[key], tensor, atol=1e-4, err_msg=str(key))


def waits_in(action):
    card.waits.clear()
    if ranks.device().type != "cuda":
        action()
        return list(card.waits)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [str(each) for each in caught if "called a synchronizing" in str(each.message)]


def waits_in_steps(job):
    """In four steps, from the shards to the optimizer. The loss is read after the last."""

    with contextlib.closing(Trainer(job)) as run:
        run.take_steps(2)
        waits = waits_in(lambda: run.take_steps(6))
        run.engine.close()
    return waits


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("classify", []),
        ("classify", ["zero.stage=2", "train.optimizer=adamw", "train.recompute=true"]),
        ("segment", ["train.accumulation=2"]),
        ("pretrain", []),
        ("pretrain", ["ssl=dino-koleo", "ssl.prototypes=16"]),
    ],
)
def test_the_host_waits_only_to_read_the_loss(gpu_rank, phantoms, tmp_path, task, keys):
    command, usual = TASKS[task]
    run = job(phantoms, tmp_path, *usual, *keys, "precision=bf16", "train.log_every=10", command=command)
    (waits,) = gpu_rank.run(waits_in_steps, run)
    assert len(waits) == 1, waits


def misaligned_weights(stage):
    from pnpscale.engine.zero import Engine

    shape = architecture("segment", widths=(16, 32, 1), k_start=3)
    engine = Engine(first_snapshot(shape, 0), config(f"zero.stage={stage}"), torch.bfloat16, "muon")
    offsets = []

    def note(unit, _):
        offsets.extend(each.data_ptr() % 16 for each in (unit.weight, unit.output))

    for unit in engine.model.units.values():
        unit.register_forward_pre_hook(note)
    steps(engine, 2)
    engine.close()
    return offsets


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_weights_are_aligned(gpu_rank, stage):
    assert set(gpu_rank.run(misaligned_weights, stage)[0]) == {0}


def memory_after_rebuilds(stage):
    from pnpscale.engine.zero import Engine

    settings, used = config(f"zero.stage={stage}"), []
    snapshot = first_snapshot(architecture(), 0)
    for action in ("grow", "prune", "grow"):
        engine = Engine(snapshot, settings, torch.bfloat16, "muon")
        steps(engine, 1)
        snapshot = checkpoints.spread(edited(engine.snapshot(), [Edit("gmlp0", action, [7], "")], 0))
        used.append(torch.cuda.memory_allocated() if REAL else card.allocated)
        engine.close()
        used.append(torch.cuda.memory_allocated() if REAL else card.allocated)
    return used


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_rebuild_frees_the_memory_of_the_engine_before(gpu_rank, stage):
    gpu_rank.run(gc.collect)
    (used,) = gpu_rank.run(memory_after_rebuilds, stage)
    assert len(set(used[1::2])) == 1, used
    assert min(used[::2]) - used[1] > 14 * architecture().parameters


def deployed(model, data, out, device):
    """`calibrate`'s band, and `predict`'s answers with it."""
    from pnpscale.deploy.calibrate import calibrate

    band = BandConfig(epsilon=0.2)
    calibrate(CalibrateConfig(str(model), PackedData(str(data)), out=str(out), band=band, device=device))
    images = reader_of(Dataset.open(data), "test", False).read(np.arange(5))["images"]
    predictor = pnpscale.load(out, device)
    return predictor.band, predictor.predict(list(images.repeat(2, 1)))


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_a_saved_model_answers_as_on_the_cpu(gpu_rank, on_cpu, phantoms, tmp_path, task):
    band, answers = gpu_rank.run(deployed, on_cpu[task], phantoms, tmp_path / "gpu", "cuda")[0]
    cpu_band, expected = deployed(on_cpu[task], phantoms, tmp_path / "cpu", "cpu")
    assert (band.lower, band.upper) == pytest.approx((cpu_band.lower, cpu_band.upper), abs=3e-3)
    for answer, other in zip(answers, expected, strict=True):
        assert answer.probability == pytest.approx(other.probability, abs=1e-5)
        assert np.mean(answer.mask == other.mask) > 0.98


def batch_sizes(model):
    bundle = load_bundle(locate(model), "cuda")
    preprocessing = dataclasses.replace(bundle.description.preprocessing, shape=[512, 512])
    return [
        dataclasses.replace(bundle, inputs=Inputs(preprocessing), model=model).batch_size
        for model in (bundle.model, load_bundle(locate(model), "cpu").model)
    ]


def test_large_images_are_predicted_many_at_a_time(gpu_rank, on_cpu):
    gpu, cpu = gpu_rank.run(batch_sizes, on_cpu["segment"])[0]
    assert gpu > 50 * cpu
