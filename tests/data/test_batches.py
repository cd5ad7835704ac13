import numpy as np
import pytest
import torch

from pnpscale.config.train import AugmentConfig
from pnpscale.data.batches import evaluation_batches, training_batches
from pnpscale.data.dataset import Dataset
from pnpscale.data.order import nth_part
from pnpscale.decode.labels import Label
from pnpscale.inputs.augment import DRAWS, augment
from tests.harness import augmented, reader_of
from tests.rows import clinic, pack_table, write_table

CPU = torch.device("cpu")


def draws(count):
    return torch.rand(count, DRAWS, generator=torch.Generator().manual_seed(0)) * 2 - 1


def test_a_batch_depends_on_seed_and_step_alone(phantoms):
    reader = reader_of(Dataset.open(phantoms), "train", with_masks=True)

    def last(steps, slots=slice(None), seed=0):
        settings = {"batch_size": 10, "augmented": augmented(reader, AugmentConfig()), "device": CPU}
        return list(training_batches(reader, steps, seed=seed, slots=slots, **settings))[-1].values()

    images, masks = last(range(28, 32))
    parts = [[*last(range(31, 32), nth_part(10, rank, 3))] for rank in range(3)]
    torch.testing.assert_close(torch.cat([part[0] for part in parts]), images)
    assert torch.equal(torch.cat([part[1] for part in parts]), masks)
    assert not torch.allclose(next(iter(last(range(31, 32), seed=1))), images)


@pytest.mark.parametrize(("count", "ranks"), [(45, 1), (45, 4), (2, 3), (0, 2)])
def test_evaluation_sees_each_sample_once_in_equally_many_batches(phantoms, count, ranks):
    reader = reader_of(Dataset.open(phantoms), "val", with_masks=False)
    seen = [
        list(evaluation_batches(reader, np.arange(count), batch_size=4, rank=rank, ranks=ranks, device=CPU))
        for rank in range(ranks)
    ]
    assert len({len(batches) for batches in seen}) == 1
    assert [number for batches in seen for numbers, _ in batches for number in numbers] == list(range(count))
    assert sum((batch["labels"] != Label.IGNORE).sum() for batches in seen for _, batch in batches) == count


def test_texts_are_evaluated_beside_others_of_their_length_and_keep_their_numbers(tmp_path):
    rows = [
        row | {"Note": f"case {at} " + "cough " * (60 if at % 2 else 3)} for at, row in enumerate(clinic())
    ]
    table = write_table(tmp_path / "t.csv", rows)
    dataset = pack_table(table, tmp_path / "out", "label_column=outcome", "positive=ill")
    reader = reader_of(dataset, "train", with_masks=False)
    everything = np.arange(len(reader))
    symbols = reader.read(everything)["symbols"]
    seen = list(evaluation_batches(reader, everything, batch_size=8, rank=0, ranks=1, device=CPU))
    assert sorted(np.concatenate([numbers for numbers, _ in seen])) == everything.tolist()
    for numbers, batch in seen:
        assert np.array_equal(batch["symbols"], symbols[numbers, : batch["symbols"].shape[1]])
    assert sum(batch["symbols"].numel() for _, batch in seen) < 1.2 * np.count_nonzero(symbols)


def test_no_augmentation_changes_nothing():
    images = torch.randint(256, (3, 9, 9, 3), dtype=torch.uint8)
    masks = images[..., 0] % 4
    changed, same_masks = augment(images, masks, draws(3), AugmentConfig(0, 0, 0, 0, False), [9, 9])
    torch.testing.assert_close(changed, images / 255, atol=2e-4, rtol=0)
    assert torch.equal(same_masks, masks)


@pytest.mark.parametrize("size", [[48, 40], [24, 24], [16, 32]])
def test_a_mask_moves_with_its_image(size):
    masks = torch.zeros(40, 48, 40, dtype=torch.uint8)
    masks[:, 10:30, 5:25] = 1
    images, moved = augment(
        masks[..., None] * 255, masks, draws(40), AugmentConfig(90, 0.4, 0.2, 0, True), size
    )
    inside = moved != Label.IGNORE
    assert not inside.all()
    assert ((images[..., 0] > 0.5) == (moved == 1))[inside].float().mean() > 0.995
