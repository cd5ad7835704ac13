import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from pnpscale.config.pack import PackConfig
from pnpscale.decode.labels import Label
from pnpscale.packing.duplicates import find_duplicates
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.splits import leave_out_leaks, make_splits
from tests.data.examples import encoded, picture


def items_of(positives, negatives):
    labels = [Label.P] * positives + [Label.NOT_P] * negatives
    return [
        Item(str(at), np.empty(0), label=label, duplicate_set=at, similar_set=at)
        for at, label in enumerate(labels)
    ]


def split(items, **settings):
    findings = Findings()
    make_splits(items, PackConfig(**settings), findings)
    return Counter((item.split, item.label) for item in items), findings.warnings


@pytest.mark.parametrize("seed", range(10))
def test_no_patient_or_picture_is_on_two_sides(seed):
    random, items = np.random.default_rng(seed), items_of(100, 200)
    for item in items:
        item.patient, item.duplicate_set, item.similar_set = (
            str(random.integers(400)),
            *random.integers(2000, size=2),
        )
    counts, _ = split(items, seed=seed)
    assert len(counts) == 8
    for key in ("patient", "duplicate_set", "similar_set"):
        assert len({(getattr(i, key), i.split) for i in items}) == len({getattr(i, key) for i in items})


def test_splits_are_stratified_and_follow_the_seed():
    first, again, other = (items_of(1000, 3000) for _ in range(3))
    counts, warnings = split(first)
    split(again), split(other, seed=1)
    assert [counts[name, Label.P] for name in ("train", "val", "calibration", "test")] == [650, 100, 100, 150]
    assert all(counts[name, Label.NOT_P] == 3 * counts[name, Label.P] for name, _ in counts)
    assert [i.split for i in first] == [i.split for i in again] != [i.split for i in other]
    assert not warnings


def test_calibration_grows_to_certify_but_does_not_starve_training():
    counts, warnings = split(items_of(300, 900))
    assert counts["calibration", Label.P] == 59 and not warnings
    counts, warnings = split(items_of(100, 900))
    assert counts["calibration", Label.P] == 10 and not warnings  # folds will pool them with training
    warning, *_ = split(items_of(60, 900))[1]
    assert "have 45 independent P cases" in warning and "take 59" in warning


@pytest.mark.parametrize("given_test", [0, 10])
def test_folds_hold_out_each_image_once(given_test):
    held_out = []
    for fold in range(3):
        items = items_of(40, 50)
        for item in items[:given_test]:
            item.split = "test"
        split(items, fold=fold, folds=3)
        held_out += [int(item.name) for item in items if item.split == ("val" if given_test else "test")]
    assert sorted(held_out) == list(range(given_test, 90))


def test_the_later_split_keeps_a_shared_picture_or_patient():
    items, findings = items_of(3, 3), Findings()
    for item, name in zip(items, ["train", "val", "test", "train", "test", "train"], strict=True):
        item.split = name
    items[0].duplicate_set = items[1].duplicate_set = items[2].duplicate_set
    items[3].patient = items[4].patient = "x"
    assert [item.name for item in leave_out_leaks(items, findings)] == ["2", "4", "5"]
    assert [name for name, _ in findings.left_out] == ["0", "1", "3"]


def duplicates_of(thumbnails):
    return find_duplicates(
        np.stack(thumbnails), np.arange(len(thumbnails)), [thumbnail.tobytes() for thumbnail in thumbnails]
    )


def test_altered_copies_are_found_among_more_images_than_one_leaf_holds():
    originals = [picture(seed, 48) for seed in range(1500)]
    copies = [
        Image.open(io.BytesIO(encoded(image // 2 + 40, "JPEG", quality=70))) for image in originals[:100]
    ]
    duplicates, _ = duplicates_of(originals + list(map(np.asarray, copies)))
    assert duplicates.tolist() == [*range(1500), *range(100)]


def test_a_shifted_crop_is_similar_but_no_duplicate():
    wide = picture(0, 64)
    duplicates, similar = duplicates_of([wide[:48, :48], wide[1:49, :48], picture(1, 48)])
    assert (duplicates.tolist(), similar.tolist()) == ([0, 1, 2], [0, 0, 1])


def test_images_of_one_template_are_not_duplicates():
    random = np.random.default_rng(0)
    images = [
        (picture(0, 48) + random.normal(0, 3, (48, 48))).clip(0, 255).astype(np.uint8) for _ in range(50)
    ]
    duplicates, similar = duplicates_of([*images, images[0]])
    assert duplicates.tolist() == similar.tolist() == [*range(50), 0]
