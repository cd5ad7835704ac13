"""A source that grows, and a model that recognises its cases in another pack."""

import numpy as np
import pytest

from pnpscale.data.dataset import SPLITS
from pnpscale.deploy.known_cases import ALL_USES, known_among, remember
from pnpscale.system.errors import UserError
from tests.data.examples import pack_files, pictures, rows, two_classes
from tests.rows import clinic, pack_table, write_table


def categorical(count, seed=0):
    """Of only 18 kinds."""
    cells = np.random.default_rng(seed).integers(3, size=(count, 3))
    return [{"a": "xyz"[a], "b": "xyz"[b], "outcome": "ill" if c else "well"} for a, b, c in cells]


def packed(folder, table, out="out", *keys):
    source = write_table(folder / "t.csv", table)
    dataset = pack_table(source, folder / out, "label_column=outcome", "positive=ill", *keys)
    splits = {int(name[6:]) - 1: row["split"] for name, row in rows(dataset.root / "samples.csv").items()}
    return dataset, [splits[at] for at in range(len(table))]


def known_of(dataset):
    return [remember(use, dataset, [use], dataset.preprocessing) for use in ALL_USES]


def met(dataset, known, uses=ALL_USES):
    return {
        name: found
        for split in SPLITS
        for name, found in zip(dataset.sources(split), known_among(dataset, split, known, uses), strict=True)
    }


@pytest.mark.parametrize("make", [clinic, categorical])
def test_appended_rows_move_no_earlier_one_and_fill_the_splits(tmp_path, make):
    table = make(600)
    before, after = (packed(tmp_path, table[:count])[1] for count in (400, 600))
    assert after[:400] == before
    assert after.count("test") == pytest.approx(90, abs=2)
    assert packed(tmp_path, table, "other", f"splits_from={tmp_path}/out")[1] == after
    assert packed(tmp_path, table, "out", "seed=1")[1] != after


def test_sorted_rows_keep_their_splits(tmp_path):
    table = clinic(200)
    assert packed(tmp_path, table)[1] == packed(tmp_path, table[::-1])[1][::-1]


def test_images_keep_their_splits_and_are_known_at_another_size(tmp_path):
    first, before = pack_files(tmp_path, two_classes(40), positive=["ill"], group="none")
    known, more = known_of(first), pictures((f"ill/new{at}.png" for at in range(9)), 500)
    second, after = pack_files(tmp_path, more, positive=["ill"], group="none", size=24)
    assert all(after[name]["split"] == row["split"] for name, row in before.items())
    found = met(second, known)
    assert all(found[name] for name, row in before.items() if row["split"] != "test")
    assert sum(found.values()) <= sum(row["split"] != "test" for row in before.values()) + 1


@pytest.mark.parametrize(("make", "order"), [(clinic, 1), (clinic, -1), (categorical, 1)])
def test_trained_rows_are_known_and_about_one_new_row_in_a_hundred(tmp_path, make, order):
    first, splits = packed(
        tmp_path, table := make(500), "first", "exclude=note" if make is clinic else "seed=0"
    )
    second, _ = packed(tmp_path, table[::order] + make(3000, seed=1), "second", "seed=1")
    found = met(second, known_of(first))
    by_row = np.array([found[f"t.csv:{at + 1}"] for at in range(3500)])
    assert by_row[:500][::order][np.array(splits) != "test"].all()
    assert 0.002 < by_row[500:].mean() < 0.02


def test_a_pack_is_not_written_over_its_source_under_another_name(tmp_path):
    dataset, _ = pack_files(tmp_path, two_classes(), positive=["ill"])
    (tmp_path / "link").symlink_to(dataset.root.path)
    with pytest.raises(UserError, match="is an input"):
        pack_files(tmp_path, {}, source=f"{tmp_path}/link", positive=["1"])
