import numpy as np
import pytest

from pnpscale.config.pack import PackConfig
from pnpscale.decode.labels import Label
from pnpscale.packing.items import Findings, split_named
from pnpscale.packing.patients import guess_patients
from pnpscale.packing.sources.images import find_items, source_files
from pnpscale.system.errors import UserError
from tests.data.examples import write_files

IMAGES = ["images/007.png", "images/b.1.JPG", "images/é c.png"]


def find(tmp_path, names, files=None, **settings):
    """Images are not opened at this stage, so they can be empty."""
    source, findings = write_files(tmp_path / "in", dict.fromkeys(names, b"") | (files or {})), Findings()
    config = PackConfig(source=source, out=str(tmp_path / "out"), **settings)
    items = find_items(source_files(config), config, findings)
    if not config.group and not any(item.patient for item in items):
        guess_patients(items, [""] * len(items), findings)
    return findings.settle_problems(items, skip=False)


@pytest.mark.parametrize(
    "table",
    [
        "id,grade\n007,0\nb.1,2\né c,1\n",
        "\ufeffID;Grade ;;\r\n007.png;0;;\r\n;;;\r\nB.1.jpg;2,0;;\r\ne\u0301 c.png;1;;",
        "grade\tfile\n0\timages/007.png\n2.0\t./images/b.1.JPG\n1\tC:\\data\\images\\é c.png\n",
        'Grades\nExported,2024-01-01\n\nimage,note,grade\n7,"a, b",0\nb.1,"x\ny",2\né c,,1\nTotal,,3\n',
        "007,0\nb.1,2\né c,1\n",
        "id,grade\nabsent,5\n007,0\nid,grade\nb.1,2\né c,1\n007,0\n",
        ",image,grade\n5,007,0\n6,b.1,2\n7,é c,1\n",
        "id,finding\n007,0\nb.1,0|2\né c,1\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, table):
    items = find(tmp_path, IMAGES, {"labels.CSV": table}, positive=["2"], ambiguous=["1"])
    assert [item.label for item in items] == [Label.NOT_P, Label.P, Label.AMBIGUOUS]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("id,grade\n007,0\nb.1,2\né c,NA\n", "é c.png: it has no label"),
        ("id,grade\n007,0\nb.1,2\n", "é c.png: it has no label"),
        ("id,grade\n007,0\n007,2\nb.1,2\né c,1\n", "007.png: its rows disagree"),
        ("id,grade\n007,0,2\nb.1,2\né c,1\n", "more cells than the header"),
        ("id,left,right\n007,0,2\nb.1,2,0\né c,1,1\n", "label_column=: left, right"),
        ("id,grade,grade\n007,0,2\nb.1,2,0\né c,1,1\n", "several columns named grade"),
        ("id,grade\n007,0\nb.1,3\né c,1\n", "positive=2 is not one of the classes, which are: 0, 1, 3"),
        ("id,grade\nx,0\n", "No column of labels.csv names the images"),
        ("id,grade\né c,2\n".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(tmp_path, table, cause):
    with pytest.raises(UserError, match=cause):
        find(tmp_path, IMAGES, {"labels.csv": table}, positive=["2"])


def test_tables_per_split_may_reuse_ids(tmp_path):
    names = [f"images/{split}/{at}.png" for split in ("test", "train") for at in "ab"]
    tables = {"labels/train.csv": "id,y\na,1\nb,0", "labels/test.csv": "id,y\na,0\nb,1"}
    items = find(tmp_path, names, tables, positive=["1"], labels=["labels"])
    assert [(item.split, item.label) for item in items] == [
        ("test", 0),
        ("test", 1),
        ("train", 1),
        ("train", 0),
    ]


def test_a_table_elsewhere_gives_splits_and_patients(tmp_path):
    (tmp_path / "t.tsv").write_text(
        "id\ty\tPatient ID\tSplit\n007\t1\tA\tTest\nb.1\t0\tA\ttest\né c\t0\tB\tvalid"
    )
    items = find(tmp_path, IMAGES, positive=["1"], labels=[str(tmp_path / "t.tsv")])
    assert [(item.patient, item.split) for item in items] == [("a", "test"), ("a", "test"), ("b", "val")]


@pytest.mark.parametrize(
    "layout",
    ["set/{split}/{name}/1.png", "{name}/{split}/1.png", "x_{split}/x_{split}/{name}/images/1.png"],
)
def test_class_and_split_folders_in_any_order(tmp_path, layout):
    expected = {
        layout.format(split=folder, name=name): (split, label)
        for folder, split in (("Training", "train"), ("valid", "val"), ("TEST", "test"))
        for name, label in (("Ill", Label.P), ("well", Label.NOT_P), ("unsure", Label.AMBIGUOUS))
    }
    items = find(tmp_path, expected, positive=["ill"], ambiguous=["unsure"])
    assert {item.name: (item.split, item.label) for item in items} == expected


def test_classes_may_be_named_like_splits_or_masks(tmp_path):
    items = find(tmp_path / "a", ["test_neg/1.png", "test_pos/1.png"], positive=["test_pos"])
    assert [(item.split, item.label) for item in items] == [(None, 0), (None, 1)]
    assert not any(
        item.split for item in find(tmp_path / "c", ["valid/1.png", "bad/1.png"], positive=["bad"])
    )
    assert len(find(tmp_path / "b", ["mask/1.png", "bare/1.png"], positive=["mask"])) == 2
    assert [split_named(name) for name in ("testis", "train_test", "TrainSet")] == [None, None, "train"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "The classes are: ill, well"),
        ({"positive": ["sick"]}, "which are: ill, well"),
        ({"positive": ["ill", "well"]}, "No class is left"),
        ({"positive": ["ill"], "group": "patient"}, "matches no name"),
        ({"positive": ["ill"], "labels": ["absent.csv"]}, "absent.csv is no CSV"),
        ({"task": "segment"}, "No image has a mask"),
    ],
)
def test_mistaken_settings_name_the_cause(tmp_path, settings, cause):
    with pytest.raises(UserError, match=cause):
        find(tmp_path, ["ill/1.png", "well/2.png"], **settings)


@pytest.mark.parametrize(
    ("name", "patients"),
    [
        ("patient{p}_view{v}.png", 20),
        ("Subject {p}/{v}.png", 20),
        ("SITE2-IM-{p:04d}-{v:04d}.png", 20),
        ("{p}_{side}.png", 20),
        ("m{v} ({p}).png", 0),
        ("2024_{p}{v}.png", 0),
        ("image_{p}{v}.png", 0),
    ],
)
def test_patient_ids_are_guessed_only_where_plain(tmp_path, name, patients):
    names = [name.format(p=p, v=v, side=("left", "right")[v]) for p in range(20) for v in range(2)]
    assert len({item.patient for item in find(tmp_path, names, labels=["none"])} - {None}) == patients


def test_medmnist_keeps_its_splits(tmp_path):
    def medmnist(shape):
        arrays = {f"{split}_images": np.zeros((2, *shape), np.uint8) for split in ("train", "test")}
        np.savez(tmp_path / "a.npz", **arrays, train_labels=[[0], [3]], test_labels=[[3], [1]])
        return find(tmp_path, [], {"a.npz": (tmp_path / "a.npz").read_bytes()}, positive=["3"])

    found = [(item.split, item.label) for item in medmnist((28, 28, 3))]
    assert found == [("train", 0), ("train", 1), ("test", 1), ("test", 0)]
