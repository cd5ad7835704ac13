"""Each kind of awkward source gives its right result, or a refusal that names the key which settles it."""

import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pydicom.data
import pytest
from pycocotools import mask as coco

from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.decode.files import list_files
from pnpscale.decode.images import load_image
from pnpscale.decode.labels import label_key
from pnpscale.decode.numbers import readings
from pnpscale.decode.pixels import Scale
from pnpscale.decode.tables import read_blocks
from pnpscale.inputs.combined import Inputs
from pnpscale.packing.classes import classes_in_cells
from pnpscale.packing.patients import patient_columns
from pnpscale.system.errors import UserError
from tests.data.examples import pack_files, picture, pictures, rows, write_files
from tests.harness import reader_of
from tests.packing import awkward_files as files
from tests.packing.awkward_files import dicom, save_dicom, square, texture
from tests.rows import clinic, pack_table, write_table


class Packed:
    def __init__(self, source, *keys):
        self.dataset = pack_table(source, source.with_name("out"), "size=32", *keys)
        self.table = rows(self.dataset.root / "samples.csv")
        self.counts = [sum(row["label"] == label for row in self.table.values()) for label in "102"]
        self.groups = len({row["group"] for row in self.table.values()})

    def arrays(self, name):
        found = {}
        for split in SPLITS:
            reader = reader_of(self.dataset, split, name == "masks")
            found |= zip(reader.sources(), reader.read(np.arange(len(reader)))[name], strict=True)
        return found

    def numbered(self):
        return {int(Path(name).stem): image.squeeze() for name, image in self.arrays("images").items()}


@pytest.fixture
def packed(tmp_path):
    def pack_case(name, *keys):
        files.CASES[name](tmp_path / "source")
        return Packed(tmp_path / "source", *keys)

    return pack_case


@pytest.mark.parametrize(
    ("name", "keys", "slack"),
    [
        ("masks_with_faint_noise", [], 0),
        ("masks_drawn_before_exif_turn", ["masks_follow=stored"], 0),
        ("mask_without_image_in_class_folder", ["skip_bad=true"], 0),
        ("masks_beside_field_of_view", ["mask_name=manual1"], 0),
        ("masks_without_channel_suffix", [], 0),
        ("masks_as_dicom", [], 0),
        ("masks_with_one_stray_value", [], 2),
        ("masks_crisp_beside_antialiased", [], 4),
    ],
)
def test_masks(packed, name, keys, slack):
    result = packed(name, "task=segment", *keys)
    images, masks = result.arrays("images"), result.arrays("masks")
    assert [(mask == 1).sum() for mask in masks.values()] == pytest.approx([100] * 20, abs=slack)
    assert "exif" not in name or all(images[key][mask == 1].min() > 200 for key, mask in masks.items())


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("masks_drawn_before_exif_turn", ["task=segment"], "EXIF.*masks_follow=stored"),
        ("mask_without_image_in_class_folder", ["task=segment"], "masks/0/99.png: it is a mask"),
        ("blank_means_negative", ["label_column=Swelling", "positive=1"], "blank="),
    ],
)
def test_what_is_ambiguous_is_refused(packed, name, keys, cause):
    with pytest.raises(UserError, match=cause):
        packed(name, *keys)


@pytest.mark.parametrize(
    ("name", "keys", "counts", "groups"),
    [
        ("findings_separated_by_spaces", "positive=rust", [30, 20, 0], 50),
        ("findings_as_numbers_with_commas", "positive=3", [30, 20, 0], 50),
        (
            "blank_means_negative",
            "label_column=Swelling positive=1 ambiguous=-1 blank=not-P",
            [10, 40, 10],
            60,
        ),
        ("row_per_finding", "label_column=finding positive=Nodule", [20, 20, 0], 40),
        ("row_per_study_folder", "positive=1", [20, 20, 0], 20),
        ("patients_in_dicom_headers", "positive=ill", [60, 60, 0], 30),
        ("patients_after_subtype_and_year", "positive=ill", [80, 80, 0], 40),
        ("patients_in_column_mrn", "label_column=outcome positive=ill", [120, 120, 0], 60),
        ("mirrored_and_turned_copies", "positive=ill", [60, 60, 0], 30),
        ("images_with_other_suffixes", "labels=none", [0, 0, 0], 20),
        ("shards_with_dotted_keys", "positive=1", [20, 20, 0], 40),
        ("parquet_with_embedded_images", "positive=1", [20, 20, 0], 40),
        ("rows_with_unlabelled_test_table", "label_column=outcome positive=1", [40, 40, 0], 80),
    ],
)
def test_labels_and_patients(packed, name, keys, counts, groups):
    result = packed(name, *keys.split())
    assert (result.counts, result.groups) == (counts, groups)
    assert "mrn" not in name or list(result.dataset.preprocessing.rows.columns) == ["pulse"]
    assert "parquet" not in name or result.dataset.preprocessing.rows is None


def test_lists_of_names_give_splits(packed):
    table = packed("splits_in_name_lists", "positive=ill").table
    assert {name for name in table if table[name]["split"] == "test"} == {
        f"images/pic{at}.png" for at in range(30, 40)
    }


def test_a_value_below_a_detection_limit_is_an_amount(packed):
    result = packed("numbers_below_a_detection_limit", "label_column=outcome", "positive=ill")
    assert (result.counts, result.dataset.preprocessing.rows.columns) == ([200, 200, 0], {"crp": "number"})


@pytest.mark.parametrize(
    ("name", "is_right"),
    [
        ("sixteen_bits_with_offset", lambda at, image: np.ptp(image) > 240),
        ("dicom_depth_in_header", lambda at, image: (image[3:13, 3:13] == 50).all()),
        ("dicom_with_padding", lambda at, image: (image[3:13, 3:13] == 128).all()),
        ("dicom_lossless_jpeg", lambda at, image: (image == texture(at)).all()),
        ("tiff_cmyk_16_bits", lambda at, image: (image[3:13, 3:13] == (255, 0, 0)).all()),
        (
            "sixteen_bits_around_a_power_of_two",
            lambda at, image: image.min() > 128 if at % 2 else image.max() < 128,
        ),
        ("floats_just_above_one", lambda at, image: np.abs(image - texture(at).astype(int)).max() <= 1),
    ],
)
def test_pixels_and_predict_reads_them_alike(packed, tmp_path, name, is_right):
    result = packed(name, "positive=ill")
    images = result.numbered()
    assert result.counts == [10, 10, 0]
    assert all(is_right(at, image) for at, image in images.items())
    (reading,) = Inputs(Dataset.open(result.dataset.root).preprocessing)
    for case in reading.cases(tmp_path / "source", None):
        np.testing.assert_array_equal(
            reading.load(case)["images"].squeeze(), images[int(Path(case.source).stem)]
        )


def test_ct_gets_one_window_and_another_pack_must_share_it(tmp_path):
    for at in range(20):
        window = (
            {"WindowCenter": 40, "WindowWidth": 400}
            if at % 4
            else {"WindowCenter": -600, "WindowWidth": 1500}
        )
        pixels = np.where(square(), 1064, texture(at, 0, 2000, np.int16))
        scan = dicom(pixels, Modality="CT", RescaleIntercept=-1024, RescaleSlope=None, **window)
        save_dicom(tmp_path / f"source/{files.class_of(at)}/{at}.dcm", scan)
    first = Packed(tmp_path / "source", "positive=ill")
    assert {image[5, 5] for image in first.numbered().values()} == {128}
    (reading,) = Inputs(first.dataset.preprocessing)
    with pytest.raises(UserError, match=r"intensity=\[-160.0,239.0\]"):
        reading.check_fit(Packed(tmp_path / "source", "positive=ill", "intensity=[0,80]").dataset, [])
    reading.check_fit(Packed(tmp_path / "source", "positive=ill", "intensity=[-160.0,239.0]").dataset, [])


def test_a_hot_pixel_does_not_darken_a_set_and_mixed_depths_are_asked_about(tmp_path):
    images = {f"{files.class_of(at)}/{at}.png": texture(at, 0, 200, np.uint16) for at in range(20)}
    images["ill/1.png"][9, 9] = 65535
    write_files(tmp_path / "source", images)
    assert Packed(tmp_path / "source", "positive=ill").numbered()[0].max() == 200
    write_files(tmp_path / "source", {name: image * 257 for name, image in images.items() if "well" in name})
    with pytest.raises(UserError, match="intensity=each"):
        Packed(tmp_path / "source", "positive=ill")


@pytest.mark.parametrize(
    ("cells", "positive", "expected"),
    [
        (["tumor", "no tumor", "no_tumor"], "tumor", [1, 0, 0]),
        (["a", "['a', 'b']", "b", "a/b"], "a", [1, 1, 0, 1]),
        (["1", "1.5", "-1", "11", "1,0"], "1", [1, 0, 0, 0, 1]),
        (["rust", "severe rust", "healthy"], "rust", None),
        (["3", "3,4", "1"], "3", None),
    ],
)
def test_a_cell_with_a_positive_class_is_never_not_p_in_silence(cells, positive, expected):
    if expected:
        classes = classes_in_cells(set(cells), PackConfig(positive=[positive]))
        assert [label_key(classes[cell]) == positive for cell in cells] == expected
        return
    with pytest.raises(UserError, match=cells[1]):
        classes_in_cells(set(cells), PackConfig(positive=[positive]))
    assert (
        classes_in_cells(set(cells), PackConfig(positive=[positive], negative=[cells[1]]))[cells[1]]
        == cells[1]
    )


def test_patients_in_folders_and_across_given_splits(tmp_path):
    names = [
        f"{files.class_of(at)}/{'xyzw'[at % 4] * (1 + at // 4)}/{view}.png"
        for at in range(24)
        for view in "ab"
    ]
    assert (
        len(
            {
                row["group"]
                for row in pack_files(tmp_path / "a", pictures(names), positive=["ill"])[1].values()
            }
        )
        == 24
    )
    names = [
        f"{'test' if at % 5 == view == 0 else 'train'}/{files.class_of(at)}/patient{at + 50}_{view}.png"
        for at in range(30)
        for view in range(2)
    ]
    table = pack_files(tmp_path / "b", pictures(names), positive=["ill"])[1]
    assert {name for name in names if name not in table} == {
        f"train/{files.class_of(at)}/patient{at + 50}_1.png" for at in range(0, 30, 5)
    }


def test_only_a_column_that_settles_another_is_taken_for_patients():
    random = np.random.default_rng(0)
    people = random.integers(60, size=300)
    columns = {"chart": 4000 + 7 * people, "sex": people % 2, "fee": random.integers(100, 160, 300)}
    assert patient_columns({name: list(map(str, cells)) for name, cells in columns.items()}) == ["chart"]


@pytest.mark.parametrize("kind", ["coco", "labelme"])
def test_outlines_become_masks(tmp_path, kind):
    sources = {f"images/{at}.png": texture(at) for at in range(12)}
    encoded = coco.encode(np.asfortranarray(square(1)))
    outlines = [[[3, 3, 13, 3, 13, 13, 3, 13]], encoded | {"counts": encoded["counts"].decode()}]
    whole = {
        "images": [{"id": at, "file_name": f"{at}.png", "height": 32, "width": 32} for at in range(12)],
        "categories": [{"id": 1, "name": "Lesion"}, {"id": 2, "name": "ruler"}],
        "annotations": [
            {"image_id": at, "category_id": 1 + (at > 9), "segmentation": outlines[at % 2]}
            for at in range(11)
        ],
    }
    for at in range(12 * (kind == "labelme")):
        shape = {"label": "ruler" if at > 9 else "Lesion", "points": [[3, 3], [12, 3], [12, 12], [3, 12]]}
        own = {"shapes": [shape], "imagePath": f"..\\images\\{at}.png", "imageHeight": 32, "imageWidth": 32}
        sources[f"notes/{at}.json"] = json.dumps(own)
    write_files(tmp_path / "source", sources | ({"all.json": json.dumps(whole)} if kind == "coco" else {}))
    for name, mask in Packed(tmp_path / "source", "task=segment", "positive=lesion").arrays("masks").items():
        np.testing.assert_array_equal(mask, square(int(Path(name).stem) < 10))


def test_a_spreadsheet_gives_what_its_csv_does(tmp_path):
    table, book = clinic(), openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Visits")
    for row in [["Clinic export"], [], list(table[0]), *(list(row.values()) for row in table)]:
        sheet.append([str(cell) if isinstance(cell, str) else cell for cell in row])
    book.save(tmp_path / "t.xlsx")
    sources = tmp_path / "t.xlsx", write_table(tmp_path / "t.csv", table)
    packs = [
        pack_table(each, tmp_path / each.suffix[1:], "label_column=outcome", "positive=ill")
        for each in sources
    ]
    assert packs[0].fingerprint == packs[1].fingerprint


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    """Or a patient's later visits would have no id, and could land in another split."""
    book, visits = openpyxl.Workbook(), [[f"p{at // 3}", str(at)] for at in range(9)]
    for row in [[], ["", "Clinic export"], ["", "patient", "visit"], *(["", *own] for own in visits)]:
        book.active.append([cell or None for cell in row])
    for cells in ("B2:C2", "B4:B6", "B7:B9", "B10:B14", "A1:A3", "F4:F20"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    (table,) = read_blocks(list_files(str(tmp_path / "t.xlsx"))[0], ["patient", "visit"])
    assert list(map(list, zip(*table.columns.values(), strict=True))) == visits


def test_every_single_frame_sample_of_pydicom_is_read():
    """Two of them are damaged on purpose."""
    read = 0
    for path in Path(pydicom.data.__file__).with_name("test_files").glob("*.dcm"):
        file = pydicom.dcmread(path, force=True) if not re.search("truncated|embedded-seq", path.name) else {}
        if "PixelData" in file and "Rows" in file and file.get("NumberOfFrames", 1) in (1, None):
            assert load_image(path.read_bytes(), [8, 8], 3, Scale(0, 2000))[1] == (file.Rows, file.Columns), (
                path.name
            )
            read += 1
    assert read > 50


def test_a_link_to_itself_and_extreme_cells_are_problems_like_any_other(tmp_path):
    write_files(
        tmp_path / "source", pictures(f"{name}/{at}.png" for name in ("ill", "well") for at in range(9))
    )
    (tmp_path / "source/ill/loop.png").symlink_to("loop.png")
    assert Packed(tmp_path / "source", "positive=ill", "skip_bad=true").counts == [9, 9, 0]
    assert not readings("1.7e308") and not readings("1" + " " * 10**6 + "x") and not readings("<" * 10**4)


@pytest.mark.parametrize(("thickness", "shape"), [(100, [158, 317]), (3, [400, 800])])
def test_the_size_keeps_the_aspect_ratio_and_thin_structures(tmp_path, thickness, shape):
    mask = np.zeros((400, 800), np.uint8)
    mask[50 : 50 + thickness] = 255
    images = {f"images/{at}.png": picture(at, 800)[:400] for at in range(6)}
    masks = {f"masks/{at}.png": mask for at in range(6)}
    assert pack_files(tmp_path, images | masks, task="segment", size=None)[0].preprocessing.shape == shape
