"""What only the pretend GPU can show: every byte, and two ranks. And that it catches what it should."""

import gc

import pytest
import torch

from pnpscale.model.snapshot import first_snapshot
from pnpscale.system import ranks
from tests.engine.test_gpu import waits_in_steps
from tests.engine.test_zero import steps
from tests.harness import Ranks, architecture, config, job, objective, random_batch
from tests.pretend_gpu import DEVICE, card

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks"), gpu="pretend") as ranks:
        yield ranks


def make_mistakes():
    there, here = torch.ones(9, device=DEVICE), torch.ones(9)
    for message, mistake in {
        "two devices": lambda: there * 2 + here,
        "numpy": there.numpy,
        "NCCL": lambda: torch.distributed.all_reduce(here),
        "aligned": lambda: torch.nn.functional.linear(there[:8], there[None, 1:]),
    }.items():
        with pytest.raises((RuntimeError, TypeError), match=message):
            mistake()
    card.waits.clear()
    return [there.sum().item(), there.tolist(), there.cpu(), there[there > 0], here.to(DEVICE)] and card.waits


def test_mistakes_are_caught(two_gpus):
    assert two_gpus.run(make_mistakes)[0] == ["make_mistakes"] * 5


def peak_of_a_run(job):
    from pnpscale.engine.loop import train

    gc.collect()
    before = card.peak = card.allocated
    card.pinning_threads.clear()
    train(job)
    return card.peak - before, card.pinning_threads


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("train", ["train.batch_size=64", "run.report=true"]),
        ("train", ["task=segment", "train.batch_size=64", "train.recompute=true", "zero.stage=3"]),
        ("train", ["task=segment", "data.crop=24", "train.accumulation=2", "zero.stage=2"]),
        ("train", ["model.token_width=256", "train.batch_size=32"]),
        ("pretrain", ["ssl=dino", "ssl.prototypes=16", "train.batch_size=32"]),
    ],
)
def test_no_pass_exceeds_the_estimate_and_another_thread_pins(two_gpus, phantoms, tmp_path, command, keys):
    fixed = "precision=bf16", "train.steps=2", "sen.interval=2", "sen=fixed", "sen.k_max=4", "model.depth=1"
    run = job(phantoms, tmp_path, *fixed, "sen.utility_samples=48", *keys, command=command)
    estimate = sum(run.memory(run.architecture, 2, 2).values())
    for peak, threads in two_gpus.run(peak_of_a_run, run):
        assert estimate / 3 < peak <= estimate
        assert {name.partition("_")[0] for name in threads} == {"prefetch"}


@pytest.mark.parametrize("stage", [1, 2])
def test_overlapped_ranks_wait_once_as_the_backward_pass_ends(two_gpus, phantoms, tmp_path, stage):
    run = job(phantoms, tmp_path, "precision=bf16", "train.log_every=10", f"zero.stage={stage}")
    waits = two_gpus.run(waits_in_steps, run)[0]
    assert waits[:4] == ["independent_gradient_partition_epilogue"] * 4
    assert set(waits[4:]) == {"take_steps", "total"}


def weights_present():
    """As the projection begins in the third step."""
    from pnpscale.engine.zero import Engine

    shape = architecture(rule="none", k_max=2)
    engine, seen = Engine(first_snapshot(shape, 0), config("zero.stage=3"), torch.bfloat16, "muon"), {}
    # Taken now, since asking a module for its weight during a pass would gather it.
    weights = {name: unit.weight for name, unit in engine.model.units.items()}
    engine.model.units["projection"].register_forward_pre_hook(
        lambda *_: seen.update({name: each.ds_status.name for name, each in weights.items()})
    )
    steps(engine, 3)
    engine.close()
    return seen


def test_stage_3_releases_and_prefetches_even_a_small_model(two_gpus):
    seen = two_gpus.run(weights_present)[0]
    assert (seen["down0"], seen["projection"]) == ("NOT_AVAILABLE", "AVAILABLE")
    assert "INFLIGHT" in (seen["attention0"], seen["gmlp1"], seen["attention1"])


def gradient_of_equal_parts(stage, parts):
    """Adam's first moment after a step in which every part of every rank is the same batch."""
    from pnpscale.engine.zero import Engine

    shape, settings = architecture(), config(f"zero.stage={stage}", f"train.accumulation={parts}")
    engine = Engine(first_snapshot(shape, 0), settings, torch.bfloat16, "adamw")
    batch = random_batch(shape, 2)
    batch["images"] = batch["images"].bfloat16()
    engine.train_step([batch] * parts, 2048 * parts * ranks.count(), 1e-3, objective(engine.architecture))
    moment = engine.snapshot().read("down1.weight", "exp_avg").clone()
    engine.close()
    return moment.numpy()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gradients_accumulate_in_fp32(two_ranks, stage):
    whole, summed = (two_ranks.run(gradient_of_equal_parts, stage, parts)[0] for parts in (1, 16))
    assert summed == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_backbones_constants_follow_it_to_the_device_in_bf16(two_gpus, phantoms, tmp_path, stage):
    import timm

    name, file = "resnetblur18", tmp_path / "weights.pt"
    torch.save(timm.create_model(name).state_dict(), file)
    keys = f"model.backbone={name}", f"model.backbone_file={file}", "freeze=true", f"zero.stage={stage}"
    two_gpus.train(
        phantoms, tmp_path / "run", *keys, "precision=bf16", "train.steps=1", "train.batch_size=128"
    )
    assert (tmp_path / "run/summary.json").exists()
