import numpy as np
import pytest
import torch

import pnpscale
from tests.engine.test_zero import through_edits
from tests.harness import EAGER, SHORT, Ranks, architecture, edits_made, losses, summary
from tests.rows import clinic, pack_table, write_table
from tests.sen.test_edits import random_edits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
]


@pytest.fixture(scope="module")
def gpu_rank(tmp_path_factory):
    with Ranks(1, tmp_path_factory.mktemp("ranks"), gpu=0) as ranks:
        yield ranks


@pytest.mark.parametrize("task", ["classify", "segment"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gpu_run_follows_a_cpu_run(gpu_rank, one_rank, phantoms, tmp_path, task, stage):
    run = "train.steps=20", f"task={task}", f"zero.stage={stage}", *EAGER
    cpu, gpu = (
        one_rank.train(phantoms, tmp_path / "cpu", *run),
        gpu_rank.train(phantoms, tmp_path / "gpu", *run),
    )
    assert edits_made(gpu) == edits_made(cpu)
    assert losses(gpu) == pytest.approx(losses(cpu), abs=1e-4)
    rounded = gpu_rank.train(phantoms, tmp_path / "bf16", *run, "precision=auto")
    assert losses(rounded) != losses(gpu)
    assert summary(rounded)["test"]["loss"] == pytest.approx(summary(cpu)["test"]["loss"], abs=0.05)
    image = np.random.default_rng(0).integers(256, size=(40, 50), dtype=np.uint8)
    on_cpu, on_gpu = (pnpscale.load(gpu, device).predict(image)[0].probability for device in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "keys"), [("train", []), ("pretrain", ["ssl=dino-koleo"]), ("pretrain", ["ssl=sigreg"])]
)
def test_rows_and_pretraining_on_a_gpu_follow_a_cpu_run(gpu_rank, one_rank, tmp_path, command, keys):
    data = pack_table(write_table(tmp_path / "t.csv", clinic()), tmp_path / "data", "positive=ill").root
    cpu, gpu, rounded = (
        losses(ranks.train(data, tmp_path / name, *SHORT, *keys, *more, command=command))
        for ranks, name, more in (
            (one_rank, "cpu", []),
            (gpu_rank, "gpu", []),
            (gpu_rank, "bf16", ["precision=bf16"]),
        )
    )
    assert gpu == pytest.approx(cpu, abs=1e-3)
    assert rounded[0] == pytest.approx(cpu[0], rel=0.1)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_edits_on_a_gpu_give_the_same_tensors(gpu_rank, one_rank, stage):
    plans = random_edits(architecture(), np.random.default_rng(stage), 3)
    cpu, gpu = (ranks.run(through_edits, architecture(), plans, stage)[0] for ranks in (one_rank, gpu_rank))
    for key, tensor in cpu.items():
        np.testing.assert_allclose(gpu[key], tensor, atol=1e-4, err_msg=str(key))
