"""Whole runs on planted data, where the right edits are known."""

import numpy as np
import pytest

from pnpscale.data.writer import Sample, write_dataset
from pnpscale.engine import checkpoints
from pnpscale.model.snapshot import Snapshot, first_snapshot
from pnpscale.system.storage import locate
from tests.harness import edits_made, job, summary

pytestmark = pytest.mark.slow
RUN = [
    *(f"augment.{key}=0" for key in ("rotation", "zoom", "shift", "intensity")),
    *("model.stem_width=4", "model.token_width=8", "model.depth=1", "sen.k_start=1", "sen.k_max=6"),
    *("train.steps=1500", "train.batch_size=64", "train.learning_rate=0.015", "train.log_every=50"),
]


def patterns(folder, shuffled):
    """Noisy copies of 512 random patterns with arbitrary labels: telling them apart takes width."""
    random = np.random.default_rng(0)
    pictures = random.integers(20, 236, (512, 8, 8, 1))

    def split(count):
        kinds = np.arange(count) % len(pictures)
        labels = random.permutation(kinds % 2) if shuffled else kinds % 2
        images = (pictures[kinds] + random.integers(-10, 10, (count, 8, 8, 1))).astype(np.uint8)
        return [Sample(f"{key:05d}", images[key], labels[key], key) for key in range(count)]

    write_dataset(locate(folder), "classify", ["odd"], {"train": split(4096), "val": split(512)}).commit()
    return folder


def dormant(folder):
    return sum(layer["dormant"] for layer in summary(folder)["layers"].values())


def growths(folder):
    return len({step for step, _, action, _ in edits_made(folder) if action == "grow"})


def test_the_default_rule_grows_where_width_is_needed(one_rank, tmp_path):
    data = patterns(tmp_path / "data", shuffled=False)
    grown, narrow = (
        [one_rank.train(data, tmp_path / f"{name}{seed}", *RUN, *keys, f"seed={seed}") for seed in range(3)]
        for name, keys in (("grown", []), ("narrow", ["sen=fixed", "sen.k_max=1"]))
    )
    assert all(growths(run) for run in grown)
    grown_loss, narrow_loss = (sum(summary(run)["val"]["loss"] for run in runs) for runs in (grown, narrow))
    assert grown_loss < 0.75 * narrow_loss


def test_on_shuffled_labels_the_default_rule_stops_and_the_posts_rule_does_not(one_rank, tmp_path):
    data = patterns(tmp_path / "data", shuffled=True)
    default = one_rank.train(data, tmp_path / "default", *RUN)
    post = one_rank.train(data, tmp_path / "post", *RUN, "sen.rule=post")
    assert growths(default) == 1
    assert growths(post) >= 5
    assert dormant(default) > 2 * dormant(post)


def plant_dead_groups(job):
    """Group 0 of two layers has neither gate nor output, and so no gradient to revive it."""
    start = first_snapshot(job.architecture, 0)

    def read(name, role):
        tensor = start.read(name, role)
        if name.endswith((".output", ".gate")) and name.startswith(("down0", "projection")):
            tensor[..., : tensor.shape[-1] // 3] = 0
        return tensor

    saver = checkpoints.Saver(job.folder / "checkpoints", keep=1)
    saver.begin(checkpoints.spread(Snapshot(start.architecture, 0, read)), {})
    saver.wait()


@pytest.mark.parametrize("utility", ["semantic", "gradient"])
def test_planted_dead_groups_are_pruned(one_rank, tmp_path, utility):
    data = patterns(tmp_path / "data", shuffled=False)
    run = *RUN, "sen.k_start=3", f"sen={utility}", "train.steps=60", "sen.interval=5", "sen.min_gain=1"
    one_rank.run(plant_dead_groups, job(data, tmp_path / "run", *run))
    edits = edits_made(one_rank.train(data, tmp_path / "run", *run))
    pruned = [(layer, groups) for _, layer, action, groups in edits if action == "prune"]
    assert ("down0", [0]) in pruned
    assert ("projection", [0]) in pruned
