import dataclasses
import json

import numpy as np
import pytest

from pnpscale.config.train import SenConfig
from pnpscale.sen.budget import limit
from pnpscale.sen.edits import edited_architecture
from pnpscale.sen.manager import GateManager, GateState
from pnpscale.sen.utility import Utilities
from tests.harness import architecture

FLAT = [1.0] * 60
STAIRS = [0.8 ** (validation // 3) for validation in range(90)]  # each plateau is followed by a gain


def simulate(losses, useless=(), important=(), harm=0.0, **settings):
    """Feed a manager made-up validations, passing its state through JSON each time, as a resume does."""
    settings = {"patience": 2, "payoff": 0.05} | settings
    config, shape, state, log = SenConfig(**settings), architecture(**settings), GateState(), []
    for loss in losses:
        manager = GateManager(config, GateState(**json.loads(json.dumps(dataclasses.asdict(state)))), 0)
        if manager.due(loss):
            utilities = {}
            for name, ids in shape.groups.items():
                scores = np.array([0.0 if (name, group) in useless else 1.0 for group in ids])
                importance = np.full(len(ids), 1e6 if name in important else 1.0)
                utilities[name] = Utilities(scores, scores, scores > 0, scores > 0, importance)
            plan = manager.plan(shape, loss, utilities, lambda _, loss=loss: loss * (1 + harm))
            log += [(manager.state.validations, edit) for edit in plan]
            shape = edited_architecture(shape, plan)
        state = manager.state
    return shape, log, manager


def when(log, action):
    return sorted({validation for validation, edit in log if edit.action == action})


def is_full(shape, manager):
    return all(shape.count(name) == limit(manager.config, shape, name) for name in shape.layers)


def test_nothing_happens_while_the_loss_falls_or_with_a_fixed_model():
    assert simulate([0.8**validation for validation in range(30)])[1] == []
    shape, log, manager = simulate(FLAT, rule="none")
    assert log == []
    assert is_full(shape, manager)


def test_the_default_rule_stops_growing_when_growth_does_not_pay():
    shape, log, manager = simulate(FLAT)
    assert when(log, "grow") == [3]
    assert "has not lowered validation loss" in log[-1][1].reason
    assert not is_full(shape, manager)


@pytest.mark.parametrize(
    ("rule", "losses"), [("payoff", STAIRS), ("random", STAIRS), ("post", FLAT), ("steps", STAIRS)]
)
def test_growth_ends_at_k_max_and_says_so(rule, losses):
    shape, log, manager = simulate(losses, rule=rule, k_max=4, k_max_by_kind={"gmlp": 6, "attention": 0})
    assert is_full(shape, manager)
    assert (shape.count("down0"), shape.count("gmlp1"), shape.count("attention0")) == (4, 6, 0)
    assert (log[-1][1].action, log[-1][1].reason) == ("skip", "at k_max")


def test_fixed_steps_ignore_the_loss():
    assert when(simulate([0.5**n for n in range(10)], rule="steps", patience=3)[1], "grow") == [3, 6, 9]


@pytest.mark.parametrize("layer", ["down0", "down1", "gmlp0"])
def test_capacity_goes_where_it_buys_most(layer):
    _, log, _ = simulate(FLAT[:3], important=[layer], growth=0)
    assert [edit.layer for _, edit in log] == [layer]


def test_budgets_hold():
    start = architecture()
    assert start.flops < simulate(STAIRS, max_flops=2 * start.flops)[0].flops <= 2 * start.flops
    shape, log, _ = simulate(FLAT, rule="post", max_parameters=2 * start.parameters)
    assert start.parameters < shape.parameters <= 2 * start.parameters
    assert any(edit.reason == "at the parameter budget" for _, edit in log)


def test_only_the_chosen_kinds_evolve():
    shape, log, _ = simulate(STAIRS, kinds=["projection"], k_max=5)
    assert {edit.layer for _, edit in log} == {"projection"}
    assert shape.count("down0") == 5


def test_a_pruned_layer_cools_down_and_its_id_never_returns():
    shape, log, manager = simulate(FLAT, useless=[("head", 1)], rule="post", cooldown=4)
    head = [(validation, edit.action) for validation, edit in log if edit.layer == "head"]
    assert head[:2] == [(3, "prune"), (9, "grow")]
    assert 1 not in shape.groups["head"]
    assert manager.census(shape)["head"] | {"groups": 0} == {
        "active": 8,
        "dormant": 0,
        "pruned": 1,
        "groups": 0,
    }


def test_a_new_group_is_shielded_and_the_last_one_stays():
    _, log, _ = simulate(FLAT[:9], useless=[("head", 2)], kinds=["head"], k_max=3, rule="post", cooldown=3)
    assert (when(log, "grow"), when(log, "prune")) == ([3], [7])
    assert simulate(FLAT, useless=[("head", 0), ("head", 1)], k_max=2, growth=0)[0].count("head") >= 1


def test_a_prune_that_hurts_validation_is_not_made():
    shape, log, _ = simulate(FLAT, useless=[("head", 0)], harm=0.03)
    assert 0 in shape.groups["head"]
    assert "3.0% higher" in log[0][1].reason
