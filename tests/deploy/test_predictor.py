import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pnpscale
from pnpscale.band import Band
from pnpscale.config.deploy import PredictConfig
from pnpscale.data.dataset import Preprocessing
from pnpscale.deploy.bundle import save_bundle
from pnpscale.deploy.description import Description
from pnpscale.deploy.predict import write_predictions
from pnpscale.model.snapshot import first_snapshot
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.harness import architecture, tensors

PIXELS = np.random.default_rng(0).integers(256, size=(30, 44), dtype=np.uint8)


def bundle(folder, task="classify"):
    shape = architecture(task)
    description = Description(
        shape, Preprocessing([20, 20], 1, [0.5], [0.2]), Band(0.49, 0.51, 0.05, 0.1, True, 99, 99), {}
    )
    save_bundle(locate(folder), description, tensors(first_snapshot(shape, 0)))
    return str(folder)


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(folder / name)
    return str(folder)


def rows(out):
    with (out / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_one_picture_gets_one_answer_however_it_is_given(tmp_path):
    model, folder = pnpscale.load(bundle(tmp_path / "model")), pictures(tmp_path / "in", "a.png")
    colour = PIXELS[..., None].repeat(3, 2)
    forms = [
        folder,
        tmp_path / "in/a.png",
        PIXELS,
        colour,
        colour[None],
        Image.fromarray(PIXELS).convert("P"),
        [PIXELS],
    ]
    answers = [answer.probability for form in forms for answer in model.predict(form)]
    assert answers == pytest.approx([answers[0]] * len(forms), abs=1e-6)
    assert model.predict(255 - PIXELS)[0].probability != pytest.approx(answers[0], abs=1e-6)


def test_many_images_keep_their_order(tmp_path):
    model, images = (
        pnpscale.load(bundle(tmp_path)),
        np.random.default_rng(0).integers(256, size=(1400, 20, 20), dtype=np.uint8),
    )
    answers = model.predict(images)
    assert [answer.source for answer in answers] == [str(number) for number in range(1400)]
    assert answers[-1].probability == pytest.approx(model.predict(images[-1])[0].probability, abs=1e-6)


def test_every_image_gets_a_row_and_litter_none(tmp_path):
    source = pictures(tmp_path / "in", "b/é, x.PNG", "=1+1.png", "__MACOSX/b.png")
    (tmp_path / "in/broken.jpg").write_text("no")
    write_predictions(PredictConfig(bundle(tmp_path / "model"), source, str(tmp_path / "out")))
    table = rows(tmp_path / "out")
    assert [row["source"] for row in table] == ["'=1+1.png", "b/é, x.PNG", "broken.jpg"]
    assert (table[2]["probability"], table[2]["decision"]) == ("", "unreadable")
    assert "image" in table[2]["reason"]
    assert table[0]["decision"] == pnpscale.load(tmp_path / "model").band.choose(
        float(table[0]["probability"])
    )


def test_every_file_gets_a_row_or_is_counted(tmp_path, capsys):
    source = pictures(tmp_path / "in", "a.pnm", "b.jp2", "c.avif", "d\re.png", "scan.png")
    (tmp_path / "in/scan.png").rename(tmp_path / "in/scan.export")
    for name in ("notes.docx", ".DS_Store"):
        (tmp_path / "in" / name).write_text("no")
    for _ in range(2):
        write_predictions(PredictConfig(bundle(tmp_path / "model"), source, source))
        assert "2 files hold no case" in capsys.readouterr().out
    table = rows(tmp_path / "in")
    assert [row["source"] for row in table] == ["a.pnm", "b.jp2", "c.avif", "d\re.png", "scan.export"]
    assert all(row["probability"] and row["certified"] == "true" for row in table)


def test_paths_with_one_base_name_keep_apart(tmp_path):
    model, paths = pnpscale.load(bundle(tmp_path / "model")), [f"{tmp_path}/{site}/a.png" for site in "xy"]
    pictures(tmp_path, "x/a.png", "y/a.png")
    for inputs in (paths, [tmp_path / "x", tmp_path / "y"]):
        assert [answer.source for answer in model.predict(inputs)] == paths
    assert model.predict(paths[:1])[0].source == "a.png"


def test_masks_mirror_the_input_at_its_size_and_are_not_read_back(tmp_path):
    source = pictures(tmp_path / "in", "deep/a.bmp", "b.png", "b.tif")
    for _ in range(2):
        write_predictions(PredictConfig(bundle(tmp_path / "model", "segment"), source, f"{source}/out"))
    masks = tmp_path / "in/out/masks"
    assert sorted(str(path.relative_to(masks)) for path in masks.rglob("*.png")) == [
        "b.png.png",
        "b.tif.png",
        "deep/a.png",
    ]
    mask, band = (np.asarray(Image.open(masks.parent / kind / "deep/a.png")) for kind in ("masks", "bands"))
    (answer,) = pnpscale.load(tmp_path / "model").predict(PIXELS)
    np.testing.assert_equal([mask, band], [answer.mask, answer.band_mask])
    np.testing.assert_equal(mask, 255 * (answer.probabilities >= 0.5))
    assert (mask.shape, set(np.unique(band))) == (PIXELS.shape, {0, 128, 255})
    assert len(rows(masks.parent)) == 3


def test_a_users_own_masks_are_not_overwritten(tmp_path):
    pictures(tmp_path / "set", "images/a.png", "masks/a.png")
    write_predictions(PredictConfig(bundle(tmp_path / "c"), f"{tmp_path}/set/images", f"{tmp_path}/set"))
    with pytest.raises(UserError, match="overwritten"):
        write_predictions(
            PredictConfig(bundle(tmp_path / "m", "segment"), f"{tmp_path}/set/images", f"{tmp_path}/set")
        )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda content: content[:-1] + b"?", "damaged"),
        ("model.json", lambda content: content[:50], "damaged"),
        ("model.json", lambda content: content.replace(b'"format": ', b'"format": 9'), "Upgrade"),
        ("model.json", lambda content: content.replace(b"0.51", b"0.91"), "damaged"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(tmp_path, name, change, message):
    bundle(tmp_path)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        pnpscale.load(tmp_path)


@pytest.mark.slow
def test_predicting_and_certifying_import_neither_ray_nor_deepspeed(tmp_path):
    program = (
        f"import sys, numpy, pnpscale; pnpscale.load({bundle(tmp_path)!r}).predict(numpy.zeros((9, 9)));"
        "pnpscale.band.certify([0, 1] * 60, [0, 1] * 60); print({'ray', 'deepspeed'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_model_of_images_takes_a_table_that_lists_them(tmp_path):
    model = pnpscale.load(Path(__file__).parents[1] / "stored/2/classify")
    for seed in (0, 1):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(9, 9), dtype=np.uint8)).save(
            tmp_path / f"{seed}.png"
        )
    (tmp_path / "t.csv").write_text("age,scan\n5,1.png\n6,\n7,0.png\n")
    first, second = (answer.probability for answer in model.predict(tmp_path))
    assert [answer.probability for answer in model.predict(tmp_path / "t.csv")] == [second, None, first]
