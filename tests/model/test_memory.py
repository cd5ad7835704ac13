import pytest
import torch

from pnpscale.config.cli import parse
from pnpscale.config.train import TrainConfig
from pnpscale.model.memory import saved_values
from pnpscale.model.operator import Operator
from pnpscale.run.dry_run import dry_run
from tests.harness import architecture, random_batch


def saved_by_autograd(shape, samples, recompute=False):
    model, storages = Operator(shape, recompute), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        model(random_batch(shape, samples))
    return sum(storage.nbytes() for storage in storages.values()) / 4


@pytest.mark.parametrize("task", ["classify", "segment"])
@pytest.mark.parametrize("k_max", [1, 8])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(task, k_max):
    shape = architecture(task, 48, rule="none", k_max=k_max)
    per_sample = (saved_by_autograd(shape, 6) - saved_by_autograd(shape, 2)) / 4
    assert saved_values(shape) == pytest.approx(per_sample, rel=0.2)


def test_recomputing_keeps_a_fraction_of_the_activations():
    shape = architecture("segment", 48, rule="none", k_max=8)
    kept = (saved_by_autograd(shape, 6, recompute=True) - saved_by_autograd(shape, 2, recompute=True)) / 4
    assert 0 < kept < saved_values(shape, recompute=True) < saved_values(shape) / 3


def test_a_dry_run_of_the_largest_preset_writes_nothing(phantoms, tmp_path, capsys):
    keys = ["preset=cluster", f"data.path={phantoms}", f"run.dir={tmp_path}/run", "model.depth=20"]
    dry_run(parse("train", TrainConfig, [*keys, "run.dry=true"]))
    lines = capsys.readouterr().out.splitlines()
    assert not any("Download" in line for line in lines)
    start, most = (int(cell.replace(",", "")) for cell in lines[2].split()[1:])
    assert "workers=64" in lines[0]
    assert start < 1e9 < most
    assert not any(tmp_path.iterdir())
