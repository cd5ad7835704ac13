import numpy as np
import torch

from pnpscale.data.dataset import INDEX, Dataset
from pnpscale.data.subset import Subset, nested_part
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.objectives.supervised import Supervised, entropies
from pnpscale.system.storage import locate
from tests.harness import job, reader_of


def test_parts_are_nested_stratified_and_keep_patients_together():
    index = np.zeros(1000, INDEX)
    index["group"] = np.random.default_rng(0).permutation(1000) // 5
    index["label"] = index["group"] < 20
    half, tenth, least = (nested_part(index, fraction, 1) for fraction in (0.5, 0.1, 1e-6))
    assert set(least) < set(tenth) < set(half) != set(nested_part(index, 0.5, 2))
    assert np.bincount(index["label"][tenth]).tolist() == [90, 10]
    assert len(set(index["group"][tenth])) == 20
    assert sorted(index["label"][least]) == [0, 1]


def test_shuffled_labels_and_masks_leave_their_images_together(phantoms):
    reader, batches = reader_of(Dataset.open(phantoms), "train", with_masks=True), [np.arange(100)]
    subset = Subset(reader, 1, True, 0)
    true, dealt = next(reader.stream(batches)), next(subset.stream(batches))
    assert (dealt["images"] == true["images"]).all()
    assert 0.3 < (dealt["labels"] == true["labels"]).mean() < 0.6
    assert (dealt["labels"] == subset.index["label"][:100]).all()
    assert (dealt["masks"].any((1, 2)) == (dealt["labels"] == 1)).all()


def test_a_rare_class_is_repeated_and_the_probabilities_still_fit_its_rarity(tmp_path):
    samples = [Sample(f"{key:03d}", np.zeros((8, 8, 1), np.uint8), int(key < 10), key) for key in range(250)]
    write_dataset(
        locate(tmp_path / "data"), "classify", ["rare"], {"train": samples, "val": samples}
    ).commit()
    run = job(tmp_path / "data", tmp_path / "run")
    labels = torch.from_numpy(
        run.reader("train", run.task.repeats(run.config, run.counts)).index["label"].copy()
    )
    assert labels.bincount().tolist() == [240, 80]
    logit = torch.tensor(10 / 250).logit().requires_grad_()
    Supervised(entropies, run.task.prior_shift(run.config, run.counts)).losses(
        logit.expand(len(labels)), labels
    ).mean().backward()
    assert logit.grad.abs() < 1e-6
