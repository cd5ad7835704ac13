"""Volumes, from files in their usual layouts to masks in each scan's own geometry."""

import numpy as np
import pydicom
import pytest
import SimpleITK

import pnpscale
from pnpscale.config.cli import parse
from pnpscale.config.deploy import EvaluateConfig, ExportConfig, PredictConfig
from pnpscale.config.pack import PackConfig
from pnpscale.data import patches
from pnpscale.decode.files import list_files
from pnpscale.decode.volume_files import gathered
from pnpscale.decode.volumes import read_volume
from pnpscale.deploy.evaluate import evaluate
from pnpscale.deploy.export import export
from pnpscale.deploy.predict import write_predictions
from pnpscale.inputs.combined import Inputs
from pnpscale.packing.pack import pack
from pnpscale.run.summary import summary_text
from pnpscale.system.errors import UserError
from pnpscale.tasks import TASKS
from tests.harness import SHORT, edits_made, job, losses, summary

SMALL = "train.batch_size=4", "data.crop=16"


def scan(seed):
    """A CT with a bright box and a dark one, and their mask."""
    random = np.random.default_rng(seed)
    mask = np.zeros(random.integers((10, 18, 14), (15, 26, 20)), np.uint8)
    for value in (1, 2):
        z, y, x = random.integers(1, np.array(mask.shape) - 7)
        mask[z : z + 6, y : y + 6, x : x + 6] = value
    values = np.choose(mask, [0, 300, -300]) + random.integers(-40, 40, mask.shape)
    values[:, 0] = -1000
    return values.astype(np.int16), mask


def write(path, array, spacing=(1, 1, 2), orientation="LPS"):
    image = SimpleITK.GetImageFromArray(array)
    image.SetSpacing(spacing)
    image.SetOrigin((5, -7, 11))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(image, orientation), path)


def write_series(folder, array, heights=None, tilt=0.0, series=None):
    folder.mkdir(parents=True, exist_ok=True)
    for at, pixels in enumerate(array):
        file, z = pydicom.Dataset(), 2.0 * at if heights is None else heights[at]
        file.SOPClassUID = pydicom.uid.CTImageStorage
        file.set_pixel_data((pixels + 1024).astype(np.uint16), "MONOCHROME2", 16)
        file.SeriesInstanceUID, file.PixelSpacing = f"1.2.{series[at] if series else 3}", [1, 1]
        file.ImagePositionPatient, file.ImageOrientationPatient = (
            [5, -7 + tilt * z, 11 + z],
            [1, 0, 0, 0, 1, 0],
        )
        file.RescaleSlope, file.RescaleIntercept = 1, -1024
        file.save_as(folder / f"{(7 * at) % 17}.dcm", enforce_file_format=True)


def packed(folder, *keys, source=""):
    return pack(
        parse(
            "pack", PackConfig, [f"source={folder}/source{source}", f"out={folder}/data", "workers=1", *keys]
        )
    )


@pytest.fixture(scope="module")
def organs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("organs")
    for at in range(24):
        values, mask = scan(at)
        spacing = (1, 1, 2 + (at % 5 == 0))
        write(
            folder / f"source/imagesTr/ct_{at:03d}_0000.nii.gz", values, spacing, "LPS" if at % 2 else "RAS"
        )
        write(folder / f"source/labelsTr/ct_{at:03d}.nii.gz", mask, spacing)
    write(folder / "source/imagesTs/ct_100_0000.nii.gz", values)
    return packed(folder, "task=segment", "questions=[1,2]", "group=none")


def reader_of(dataset):
    return TASKS["segment"]().reader(dataset, "train", Inputs(dataset.preprocessing))


def test_the_plan_fixes_orientation_spacing_and_one_window(organs):
    plan, reader = organs.preprocessing.volume, reader_of(organs)
    assert plan.spacing == [2, 1, 1]
    (black, white), seen = plan.windows[0], set()
    assert -341 < black < -320 < 320 < white < 341
    for at, name in enumerate(organs.sources("train")):
        (values, mask), case = scan(number := int(name[-10:-7])), reader.read(np.array([at]))
        seen.add(number % 5 == 0)
        if number % 5:
            np.testing.assert_array_equal(case["masks"][0], [mask == 1, mask == 2])
            np.testing.assert_allclose(
                black + (case["images"][0, ..., 0].astype(float) + 2) * (white - black) / 4,
                values.clip(black, white),
                atol=0.2,
            )
        else:
            assert case["images"].shape[1] == np.rint(1.5 * len(values))
    assert len(seen) == 2


def test_a_patch_is_the_same_from_its_rows_alone_and_favours_the_foreground(organs, monkeypatch):
    def read(patch):
        reader = patches.PatchReader(organs, "train", [], patch)
        return next(reader.stream([np.arange(200) % len(reader)], [np.arange(200)]))

    whole = read([12, 4, 16])
    monkeypatch.setattr(patches, "READ_WHOLE", 1)
    np.testing.assert_equal(read([12, 4, 16]), whole)
    favoured = (read([2, 2, 2])["masks"] == 1).any((1, 2, 3, 4)).mean()
    monkeypatch.setattr(patches, "FOREGROUND", 0)
    assert favoured > 0.5 > 0.3 > (read([2, 2, 2])["masks"] == 1).any((1, 2, 3, 4)).mean()


def test_a_series_is_the_volume_that_its_nifti_is(tmp_path):
    values = scan(0)[0]
    write_series(tmp_path / "a/series", values)
    write(tmp_path / "a/z.nii", values, orientation="SAR")
    series, file = map(read_volume, gathered(list_files(str(tmp_path / "a")), True))
    np.testing.assert_array_equal(series.values, file.values)
    assert series.geometry.matches(file.geometry)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"heights": [0, 2, 4, 8, 10, 12]}, "a slice is missing"),
        ({"heights": [0, 2, 4, 6, 9, 12]}, "unevenly spaced"),
        ({"heights": [0, 2, 2, 4, 6, 8]}, "one position"),
        ({"tilt": 0.2}, "tilted by 11.3°"),
        ({"series": [1, 1, 1, 2, 2, 2]}, "holds 2 series"),
    ],
)
def test_a_faulty_series_is_refused_by_name(tmp_path, fault, message):
    for at in range(6):
        write_series(
            tmp_path / f"source/{'ill' if at % 2 else 'well'}/s{at}",
            scan(at)[0][:6],
            **(fault if at == 3 else {}),
        )
    with pytest.raises(UserError, match=f"ill/s3: .*{message}"):
        packed(tmp_path, "positive=ill")


def test_slices_with_a_label_each_stay_images(tmp_path):
    for at in range(6):
        write_series(tmp_path / f"source/s{at}", scan(at)[0][:6])
    names = [
        path.rename(path.with_name(f"slice-{at}.dcm")).name
        for at, path in enumerate(list(tmp_path.rglob("*.dcm")))
    ]
    (tmp_path / "source/a.csv").write_text(
        "id,label\n" + "".join(f"{name},{at % 2}\n" for at, name in enumerate(names))
    )
    assert not packed(tmp_path, "positive=1", "group=none").preprocessing.volume
    (tmp_path / "source/a.csv").write_text("id,label\n" + "".join(f"s{at},{at % 2}\n" for at in range(6)))
    assert packed(tmp_path, "positive=1", "group=none").preprocessing.volume


def test_a_mask_on_another_grid_is_refused(tmp_path):
    write(tmp_path / "source/images/a.nii.gz", scan(0)[0])
    write(tmp_path / "source/masks/a.nii.gz", scan(0)[1], (1, 1, 3))
    with pytest.raises(UserError, match="differs from it in shape, spacing or position"):
        packed(tmp_path, "task=segment")


def test_channels_in_files_or_on_a_fourth_axis_get_a_scale_each(tmp_path):
    for at in range(8):
        values, mask = scan(at)
        channels = [values, ((values + 1000) * 10.0**at).astype(np.float32)]
        for layout in ("files", "axis"):
            write(tmp_path / f"{layout}/source/labelsTr/s{at}.nii.gz", mask, (1, 1, 1))
        for number, own in enumerate(channels):
            write(tmp_path / f"files/source/imagesTr/s{at}_000{number}.nii.gz", own, (1, 1, 1))
        both = SimpleITK.GetImageFromArray(np.stack(channels), isVector=False)
        both.SetOrigin((5, -7, 11, 0))
        (tmp_path / "axis/source/imagesTr").mkdir(exist_ok=True)
        SimpleITK.WriteImage(both, tmp_path / f"axis/source/imagesTr/s{at}.nii.gz")
    files, axis = (packed(tmp_path / layout, "task=segment") for layout in ("files", "axis"))
    assert files.fingerprint == axis.fingerprint
    assert [window is None for window in files.preprocessing.volume.windows] == [False, True]
    assert reader_of(files).read(np.array([0]))["images"][..., 1].astype(float).std() == pytest.approx(
        1, abs=0.02
    )


@pytest.mark.slow
def test_masks_come_back_in_each_scans_own_geometry(one_rank, organs, tmp_path):
    keys = *SMALL, "train.steps=100", "sen.validations=2", "run.report=true"
    run, source = one_rank.train(organs.root, tmp_path / "run", *keys), organs.root.parent / "source"
    assert "Dice" in summary_text(job(organs.root, run, *keys))
    names = [name[-13:-7] for name in organs.sources("test")]
    write_predictions(PredictConfig(str(run), f"{source}/imagesTr", f"{tmp_path}/out"))

    def upright(path):
        return SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(path), "LPS"))

    pairs = [
        (upright(tmp_path / f"out/masks/2/{name}.nii.gz"), upright(source / f"labelsTr/{name}.nii.gz") == 2)
        for name in names
    ]
    dice = np.mean([2 * (found & true).sum() / (found.sum() + true.sum()) for found, true in pairs])
    assert 0.6 < dice == pytest.approx(summary(run)["questions"]["2"]["test"]["dice"], abs=1e-3)
    for orientation in ("LPS", "SAR", "PIL"):
        write(tmp_path / f"turned/{orientation}.nii", scan(99)[0], (1, 1.2, 2), orientation)
    write_series(tmp_path / "turned/series", scan(99)[0])
    write_predictions(PredictConfig(str(run), f"{tmp_path}/turned", f"{tmp_path}/copies"))
    for orientation in ("SAR", "PIL"):
        given, mask = (
            tmp_path / f"turned/{orientation}.nii",
            tmp_path / f"copies/masks/1/{orientation}.nii.gz",
        )
        assert SimpleITK.ReadImage(mask).IsSameImageGeometryAs(SimpleITK.ReadImage(given))
        np.testing.assert_array_equal(upright(mask), upright(tmp_path / "copies/masks/1/LPS.nii.gz"))
    assert upright(tmp_path / "copies/masks/1/series.nii.gz").max() == 1
    evaluate(
        parse("evaluate", EvaluateConfig, [f"model={run}", f"data.path={organs.root}", f"out={tmp_path}/e"])
    )


@pytest.mark.slow
def test_workers_stage_and_resuming_change_nothing(one_rank, two_ranks, organs, tmp_path):
    one = one_rank.train(organs.root, tmp_path / "one", *SMALL, *SHORT)
    two = two_ranks.train(organs.root, tmp_path / "two", *SMALL, *SHORT, "zero.stage=3")
    (two / "summary.json").unlink()
    (two / "checkpoints/step-000000007/snapshot.json").unlink()
    two_ranks.train(organs.root, two, *SMALL, *SHORT, "zero.stage=3")
    assert edits_made(one) == edits_made(two) != []
    assert losses(one) == pytest.approx(losses(two), abs=1e-4)
    assert summary(one)["test"] == pytest.approx(summary(two)["test"], abs=1e-2)


@pytest.mark.slow
def test_medmnist_volumes_are_classified_and_exported(one_rank, tmp_path):
    random, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 60), ("val", 12), ("test", 20)):
        arrays[f"{split}_labels"] = labels = np.arange(count)[:, None] % 2
        arrays[f"{split}_images"] = images = random.integers(0, 100, (count, 10, 10, 10), np.uint8)
        images[labels[:, 0] == 1, 3:7, 3:7, 3:7] += 120
    np.savez(tmp_path / "source.npz", **arrays)
    data = packed(tmp_path, "positive=1", source=".npz")
    run = one_rank.train(
        data.root, tmp_path / "run", "train.steps=30", "sen.validations=2", "run.report=true"
    )
    assert summary(run)["test"]["auc"] > 0.9
    scores = [each.probability for each in pnpscale.load(run).predict(arrays["test_images"])]
    assert np.mean(scores[1::2]) > np.mean(scores[::2]) + 0.2
    export(ExportConfig(str(run), f"{tmp_path}/m.onnx"))  # which compares the two
