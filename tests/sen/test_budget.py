"""Ending at a FLOP budget: the trained layers through barriers, and a frozen encoder by least squares."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pnpscale
from pnpscale.config.deploy import ExportConfig
from pnpscale.config.train import SenConfig
from pnpscale.data.dataset import Dataset
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.deploy.export import export
from pnpscale.model import encoder
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.run import encoder_cut
from pnpscale.sen.cutting import Cutter
from pnpscale.sen.manager import GateManager, GateState
from pnpscale.sen.ranking import within_budget
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.harness import architecture, edits_made, job, losses, reader_of, summary

FEW_TOKENS = "model.tokens=9"


@pytest.mark.parametrize("ranking", ["utility", "random", "cost", "depth", "uniform"])
def test_any_ranking_fills_the_budget_and_keeps_required_layers(ranking):
    random = np.random.default_rng(0)
    for _ in range(50):
        worth, costs = [random.random(random.integers(1, 9)) for _ in range(5)], random.integers(1, 50, 5)
        budget = costs[:2].sum() + random.integers(200)
        stays = within_budget(worth, costs, budget, ranking, random, [True, True, False, False, False])
        spare = budget - sum(cost * own.sum() for cost, own in zip(costs, stays, strict=True))
        assert stays[0].any()
        assert stays[1].any()
        assert (
            0
            <= spare
            < min([np.inf, *(cost for cost, own in zip(costs, stays, strict=True) if not own.all())])
        )


def test_the_groups_that_go_are_those_of_least_worth_for_their_cost():
    start = first_snapshot(shape := architecture(k_start=3), 0)

    def read(name, role):
        moments = torch.ones_like(start.read(name, role))
        moments[1] = {"down0.gate": 1e-3, "head.gate": 1e-3}.get(name, 1)  # and a head's group costs far less
        return moments if role == "exp_avg_sq" else start.read(name, role)

    edits = GateManager(SenConfig(), GateState(), 0).trim(Snapshot(shape, 0, read), shape.flops - 1)
    assert [(edit.layer, edit.groups) for edit in edits] == [("down0", [1])]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 24])
def test_a_run_ends_at_its_budget_whatever_its_workers(one_rank, two_ranks, phantoms, tmp_path, steps):
    keys = "sen.k_start=4", "sen.keep=0.5", f"train.steps={steps}", "sen.interval=3"
    start = job(phantoms, tmp_path / "one", *keys).architecture.flops
    one = one_rank.train(phantoms, tmp_path / "one", *keys)
    two = two_ranks.train(phantoms, tmp_path / "two", *keys, "zero.stage=3")
    assert 0.45 * start < summary(one)["predict_flops"] <= 0.5 * start
    assert len({step for step, *_ in edits_made(one)}) >= min(steps, 2)
    assert edits_made(one) == edits_made(two)
    assert losses(one) == pytest.approx(losses(two), abs=1e-4)


def test_a_budget_out_of_reach_is_refused_with_one_in_reach(phantoms, tmp_path):
    with pytest.raises(UserError, match="cannot cut it below") as refusal:
        job(phantoms, tmp_path / "a", "sen.max_flops=10")
    job(
        phantoms,
        tmp_path / "b",
        next(word for word in str(refusal.value).split() if "keep=" in word).rstrip("."),
    )


@pytest.fixture
def whole(tiny):
    plan = encoder.plan_for("test_vit", [32, 32], 16, dense=True)
    weights = encoder.converted(plan, tiny[1].partition("=")[2])
    return encoder.Encoder(plan, weights | {"statistics": encoder.UNSCALED})


def images(count, seed):
    return torch.rand(count, 4, 4, 3, generator=torch.Generator().manual_seed(seed))


def test_a_cut_removes_first_what_other_groups_make_up_for(whole):
    mlp, budget = whole.units[1], int(0.7 * whole.plan.flops)
    before = Cutter(whole, images(96, 0)).kept(budget, 6, "utility")
    mlp.weight[100:], mlp.bias[100:] = mlp.weight[:92].clone(), mlp.bias[:92].clone()
    mlp.output[:, 100:] *= 0.2
    cutter = Cutter(whole, images(96, 0))
    assert len(cutter.kept(budget, 6, "utility")[1]) < len(before[1]) - 40
    twins = [list(range(count)) for count in whole.plan.counts]
    twins[1] = list(range(100))
    cut, agreement = cutter.refitted(twins)
    cut.statistics = whole.statistics
    assert agreement > 0.995
    assert (cut(images(8, 1)) - whole(images(8, 1))).abs().mean() < 0.02


def test_a_guided_cut_beats_the_controls_and_costs_what_it_says(whole):
    for unit in whole.units:  # as in a trained network, groups differ in their effect
        unit.output *= (torch.arange(unit.output.shape[1]) >= unit.output.shape[1] // 2) + 0.2
    cutter, budget, errors = Cutter(whole, images(96, 0)), whole.plan.flops // 2, {}
    for ranking in ("utility", "random", "cost"):
        cut = cutter.refitted(cutter.kept(budget, 6, ranking))[0]
        cut.statistics = whole.statistics
        errors[ranking] = (cut(images(16, 1)) - whole(images(16, 1))).square().mean()
        with FlopCounterMode(
            display=False
        ) as counter:  # which leaves out the products within fused attention
            cut(images(1, 1))
        assert 0.9 * budget < counter.get_total_flops() <= cut.plan.flops <= budget
    assert errors["utility"] < 0.8 * min(errors["random"], errors["cost"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [["folds=2", "run.report=true", "model.regions=2"], ["task=segment", "model.stem_width=2"]]
)
def test_a_cut_model_meets_its_budget_predicts_and_exports(one_rank, phantoms, tiny, tmp_path, keys):
    keys = *tiny, FEW_TOKENS, "train.steps=3", *keys
    whole = job(phantoms, tmp_path / "whole", *keys, "sen.keep=1")
    start = encoder.EncoderPlan(**whole.start.inputs.preprocessing.encoder).flops
    start += whole.config.folds * whole.architecture.flops
    run = one_rank.train(phantoms, tmp_path / "run", *keys, "sen.keep=0.5")
    assert 0.4 * start < summary(run)["predict_flops"] <= 0.5 * start
    assert pnpscale.load(run).description.preprocessing.encoder["groups"] == summary(run)["encoder"]["groups"]
    export(ExportConfig(str(run), f"{tmp_path}/m.onnx"))  # which compares the two


def test_the_cut_depends_on_no_case_that_the_band_rests_on(phantoms, tiny, tmp_path):
    def packed(name, change):
        splits = {}
        for split in ("train", "val", "calibration"):
            cases = reader_of(Dataset.open(phantoms), split).read(np.arange(40))
            pairs = zip(cases["images"], cases["labels"] % 2, strict=True)
            splits[split] = [
                Sample(f"{at}", *((255 - image, 1 - label) if split in change else (image, label)), at)
                for at, (image, label) in enumerate(pairs)
            ]
        write_dataset(locate(tmp_path / name), "classify", [], splits).commit()
        return job(tmp_path / name, tmp_path / f"{name}-run", *tiny, FEW_TOKENS, "sen.keep=0.5").encoding.cut[
            "kept"
        ]

    assert packed("plain", ()) == packed("pooled", ("train", "calibration")) != packed("val", ("val",))


def test_by_default_a_loss_on_validation_stops_the_cut_and_a_resume_keeps_the_choice(
    phantoms, tiny, tmp_path, monkeypatch
):
    assert not job(phantoms, tmp_path / "few", *tiny, FEW_TOKENS).encoding.cut  # 45 patients can show nothing
    monkeypatch.setattr(encoder_cut, "SHARES", {0.4: 200, 0.7: 40})
    cut = job(phantoms, tmp_path / "cut", *tiny, FEW_TOKENS).encoding.cut
    assert cut["tried"][-1]["flops"] <= 0.7 * cut["tried"][0]["flops"]
    monkeypatch.setattr(encoder_cut.EncoderCut, "_errors", lambda _, own: np.full(9, 1e7 / own.plan.flops))
    assert job(phantoms, tmp_path / "cut", *tiny, FEW_TOKENS, f"run.cache={tmp_path}/new").encoding.cut == cut
    whole = job(phantoms, tmp_path / "whole", *tiny, FEW_TOKENS).encoding.cut
    assert (whole["kept"], len(whole["tried"])) == (None, 2)
