import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pnpscale.data.order import nth_part
from pnpscale.engine import checkpoints
from pnpscale.engine.optimizer import muon_matrices, orthogonalised
from pnpscale.model.snapshot import MOMENTS, Snapshot, first_snapshot
from pnpscale.sen.edits import edited
from pnpscale.system import ranks
from tests.harness import ROLES, architecture, config, model_of, objective, random_batch, tensors
from tests.sen.test_edits import random_edits

pytestmark = pytest.mark.slow
BATCH, RATE = 6, 1e-3


def steps(engine, count):
    for _ in range(count):
        batch = random_batch(engine.architecture, BATCH, engine.step)
        mine = nth_part(BATCH, ranks.rank(), ranks.count())
        own = {name: tensor[mine].to(ranks.device()) for name, tensor in batch.items()}
        own["images"] = own["images"].to(engine.dtype)
        engine.train_step([own], BATCH, RATE, objective(engine.architecture))


def state(snapshot):
    return {
        (name, role): tensor.numpy() for role in ROLES for name, tensor in tensors(snapshot, role).items()
    }


def through_edits(start, plans, stage, dtype=torch.float32, optimizer="muon"):
    """Two steps around each plan. A plan of None has no barrier."""
    from pnpscale.engine.zero import Engine

    settings = config(f"zero.stage={stage}")
    engine = Engine(first_snapshot(start, 0), settings, dtype, optimizer)
    for plan in plans:
        steps(engine, 2)
        if plan is not None:
            snapshot = checkpoints.spread(edited(engine.snapshot(), plan, 0))
            engine.close()
            engine = Engine(snapshot, settings, dtype, optimizer)
    steps(engine, 2)
    result = state(engine.snapshot())
    engine.close()
    return result


def plain_steps(snapshot, optimizer):
    """On whole tensors, without DeepSpeed."""
    model = model_of(snapshot)
    decay, matrices = config().train.weight_decay, muon_matrices(snapshot.architecture)
    adam = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), weight_decay=decay)
    named = dict(model.named_parameters())
    for name, parameter in named.items():
        moments = {moment: snapshot.read(name, moment).clone() for moment in MOMENTS}
        adam.state[parameter] = {"step": torch.tensor(float(snapshot.step)), **moments}
    for step in range(snapshot.step, snapshot.step + 2):
        batch = random_batch(snapshot.architecture, BATCH, step)
        adam.zero_grad()
        (objective(model.architecture).loss(model, batch) / len(batch["labels"])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = {name: named[name].detach().clone() for name in matrices if optimizer == "muon"}
        adam.step()
        for name, value in before.items():
            ahead = (0.1 * named[name].grad + 0.9 * adam.state[named[name]]["exp_avg"]).flatten(1)
            change = orthogonalised(ahead[None]) * 0.2 * max(ahead.shape) ** 0.5
            named[name].data = value - RATE * (decay * value + change.reshape(value.shape))

    def read(name, role):
        return named[name].detach() if role == "value" else adam.state[named[name]][role]

    return Snapshot(snapshot.architecture, snapshot.step + 2, read)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_empty_edit_is_bit_identical_to_none(two_ranks, stage, dtype):
    rebuilt, untouched = (
        two_ranks.run(through_edits, architecture(), [plan], stage, dtype)[0] for plan in ([], None)
    )
    assert rebuilt.keys() == untouched.keys()
    for key in rebuilt:
        np.testing.assert_array_equal(rebuilt[key], untouched[key], err_msg=str(key))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_any_edits_under_zero_match_a_plain_optimizer(two_ranks, seed, optimizer):
    start = architecture(["classify", "segment"][seed % 2])
    plans = random_edits(start, np.random.default_rng(seed), 3)
    expected = plain_steps(first_snapshot(start, 0), optimizer)
    for plan in plans:
        expected = plain_steps(edited(expected, plan, 0), optimizer)
    for actual in two_ranks.run(through_edits, start, plans, 1 + seed % 3, torch.float32, optimizer):
        assert actual.keys() == state(expected).keys()
        for key, tensor in state(expected).items():
            np.testing.assert_allclose(actual[key], tensor, atol=5e-5, err_msg=str(key))


def moments_across_a_barrier(plan, stage):
    from pnpscale.engine.zero import Engine

    settings = config(f"zero.stage={stage}")
    engine = Engine(first_snapshot(architecture(rule="none", k_max=3), 0), settings, torch.float32, "muon")
    steps(engine, 3)
    before = state(engine.snapshot())
    snapshot = checkpoints.spread(edited(engine.snapshot(), plan, 0))
    engine.close()
    engine = Engine(snapshot, settings, torch.float32, "muon")
    after, held = state(engine.snapshot()), sum(tensor.numel() for tensor in snapshot.held.values())
    engine.close()
    return before, after, held / (3 * snapshot.architecture.parameters)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_survivors_keep_their_moments_exactly_and_no_rank_holds_them_all(two_ranks, stage):
    from pnpscale.sen.edits import Edit

    plan = [Edit("gmlp0", "prune", [1], ""), Edit("gmlp0", "grow", [7, 8], "")]
    for before, after, held in two_ranks.run(moments_across_a_barrier, plan, stage):
        assert 0.4 < held < 0.6
        survivors = np.r_[0:10, 20:30]
        for role in ROLES:
            assert before["gmlp0.weight", role][survivors].all()
            np.testing.assert_array_equal(
                after["gmlp0.weight", role][:20], before["gmlp0.weight", role][survivors]
            )
            np.testing.assert_array_equal(
                after["gmlp0.output", role][:, :20], before["gmlp0.output", role][:, survivors]
            )
            np.testing.assert_array_equal(after["down0.weight", role], before["down0.weight", role])


class Reads(TorchDispatchMode):
    """Counts the values taken out of tensors. On a GPU, each would wait for all the work in its queue."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*arguments, **keywords or {})


def reads_in_a_step(stage):
    from pnpscale.engine.zero import Engine

    engine = Engine(first_snapshot(architecture(), 0), config(f"zero.stage={stage}"), torch.bfloat16, "muon")
    steps(engine, 1)
    with Reads() as reads:
        steps(engine, 1)
    engine.close()
    return reads.count


def test_below_stage_3_a_step_never_waits_for_a_value(two_ranks):
    assert [max(two_ranks.run(reads_in_a_step, stage)) > 0 for stage in (1, 2, 3)] == [False, False, True]


def disagree():
    ranks.require_agreement(ranks.rank(), "the plan")


def test_ranks_that_disagree_stop(two_ranks):
    with pytest.raises(RuntimeError, match="disagree on the plan"):
        two_ranks.run(disagree)
