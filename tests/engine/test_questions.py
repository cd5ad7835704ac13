"""Several questions in one pack and one model."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

import pnpscale
from pnpscale.band import certify
from pnpscale.config.cli import parse
from pnpscale.config.deploy import CalibrateConfig, EvaluateConfig, ExportConfig, PredictConfig
from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import SPLITS
from pnpscale.deploy.calibrate import calibrate
from pnpscale.deploy.evaluate import evaluate
from pnpscale.deploy.export import export
from pnpscale.deploy.predict import write_predictions
from pnpscale.packing.pack import pack
from pnpscale.run.summary import summary_text
from pnpscale.system.errors import UserError
from tests.harness import SHORT, edits_made, job, losses, reader_of, summary

NAMES = ["bright", "half/top", "rare"]
COUNT = 240


def truth(at):
    return [at % 2, at // 2 % 2, int(at % 30 == 7)]


def write_images(folder, count=COUNT):
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for at in range(count):
        image = random.integers(0, 100, (12, 12)) + 70 * truth(at)[0]
        image[:6] += 70 * truth(at)[1]
        Image.fromarray(image.astype(np.uint8)).save(folder / f"{at}.png")


def packed(folder, *keys, source=""):
    return pack(
        parse(
            "pack", PackConfig, [f"source={folder}/source{source}", f"out={folder}/data", "workers=1", *keys]
        )
    )


def labels_by_number(dataset):
    pairs = (
        zip(dataset.sources(split), dataset.index(split)["labels"].tolist(), strict=True) for split in SPLITS
    )
    return {int(name.rpartition("/")[2].partition(".")[0]): labels for own in pairs for name, labels in own}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    write_images((folder := tmp_path_factory.mktemp("findings")) / "source")
    rows = (
        [f"{at}.png", *truth(at)[:2], "" if at % 5 == 0 else ["no", "Yes"][truth(at)[2]]]
        for at in range(COUNT)
    )
    with (folder / "source/labels.csv").open("w") as file:
        csv.writer(file).writerows([["image", *NAMES], *rows])
    return packed(folder, f"questions=[{','.join(NAMES)}]", "calibration_fraction=0.25", "group=none")


def test_columns_give_a_label_each_and_splits_share_a_rare_finding(findings):
    assert labels_by_number(findings) == {
        at: [*truth(at)[:2], 3 if at % 5 == 0 else truth(at)[2]] for at in range(COUNT)
    }
    rare = {split: int((findings.index(split)["labels"][:, 2] == 1).sum()) for split in SPLITS}
    assert (rare["train"], rare["calibration"], rare["test"], rare["val"]) == (4, 2, 1, 1)


@pytest.mark.parametrize("layout", ["cell", "rows", "folders"])
def test_findings_in_cells_rows_or_folders_are_questions(tmp_path, layout):
    write_images(tmp_path / "source", 40)
    found = [
        [name for name, has in zip("ab", truth(at), strict=False) if has] or ["none"] for at in range(40)
    ]
    if layout == "folders":
        found = [names[:1] for names in found]
        for at, (name,) in enumerate(found):
            (tmp_path / "source" / name).mkdir(exist_ok=True)
            (tmp_path / f"source/{at}.png").rename(tmp_path / f"source/{name}/{at}.png")
    else:
        cells = [["|".join(names)] if layout == "cell" else names for names in found]
        lines = (f"{at}.png,{cell}" for at, own in enumerate(cells) for cell in own)
        (tmp_path / "source/labels.csv").write_text("\n".join(["image,finding", *lines]))
    dataset = packed(tmp_path, "questions=[A,b]", "group=none")
    assert labels_by_number(dataset) == {
        at: [int("a" in own), int("b" in own)] for at, own in enumerate(found)
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("questions=[a,b]", "has '-1', which is neither yes nor no"),
        ("questions=[a,c] ambiguous=-1", "questions=c is not one of the columns"),
        ("questions=[a,A]", "same name"),
    ],
)
def test_unclear_questions_are_refused(tmp_path, keys, message):
    (tmp_path / "source.csv").write_text(
        "x,a,b\n" + "".join(f"{at / 7},{at % 2},{at % 3 - 1}\n" for at in range(60))
    )
    with pytest.raises(UserError, match=message):
        packed(tmp_path, *keys.split(), source=".csv")
    rows = packed(tmp_path, "questions=[a,b]", "ambiguous=-1", source=".csv")
    assert list(rows.preprocessing.rows.columns) == ["x"]
    assert set(rows.index("train")["labels"][:, 1]) == {0, 1, 2}


@pytest.fixture(scope="module")
def run(one_rank, findings, tmp_path_factory):
    keys = "train.steps=60", "sen.validations=3", "band.epsilon=0.2", "augment.intensity=0", "run.report=true"
    folder = one_rank.train(findings.root, tmp_path_factory.mktemp("run"), *keys)
    assert "rare. NOT certified" in summary_text(job(findings.root, folder, *keys))
    return folder


@pytest.mark.slow
def test_each_question_gets_its_band_and_a_rare_one_holds_none_back(run, findings):
    reader, model = reader_of(findings, "calibration"), pnpscale.load(run)
    cases = reader.read(np.arange(len(reader)))
    scores = np.reshape([each.probability for each in model.predict(cases["images"])], (-1, 3))
    for at, name in enumerate(NAMES[:2]):
        expected = certify(scores[:, at], cases["labels"][:, at], 0.2)
        assert (model.bands[name].lower, model.bands[name].upper) == pytest.approx(
            (expected.lower, expected.upper), abs=1e-4
        )
        assert summary(run)["questions"][name]["test"]["auc"] > 0.9
    assert [band.certified for band in model.bands.values()] == [True, True, False]
    assert 'href="report/half_top/report.html"' in (run / "report.html").read_text()
    assert (run / "report/half_top/report.html").exists()


@pytest.mark.slow
def test_the_commands_answer_each_question(run, findings, tmp_path):
    write_predictions(PredictConfig(str(run), str(findings.root.parent / "source"), f"{tmp_path}/out"))
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out/predictions.csv").read_text())))
    assert [(row["source"], row["question"]) for row in rows[:3]] == [("0.png", name) for name in NAMES]
    assert len(rows) == 3 * COUNT
    keys = [f"model={run}", f"data.path={findings.root}"]
    evaluate(parse("evaluate", EvaluateConfig, [*keys, f"out={tmp_path}/figures"]))
    metrics = json.loads((tmp_path / "figures/metrics.json").read_text())
    assert metrics["questions"]["bright"]["loss"] == pytest.approx(
        summary(run)["questions"]["bright"]["test"]["loss"], abs=1e-4
    )
    assert metrics["auc"] == pytest.approx(summary(run)["test"]["auc"])
    calibrate(parse("calibrate", CalibrateConfig, [*keys, f"out={tmp_path}/new", "band.epsilon=0.3"]))
    assert [band.epsilon for band in pnpscale.load(tmp_path / "new").bands.values()] == [0.3] * 3
    export(ExportConfig(str(run), f"{tmp_path}/m.onnx"))  # which compares the two


@pytest.fixture(scope="module")
def organs(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("organs"), np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / "source" / kind).mkdir(parents=True)
    for at in range(60):
        mask = np.kron(random.integers(0, 3, (4, 4)), np.ones((6, 6))).astype(np.uint8)
        Image.fromarray(mask).save(folder / f"source/masks/{at}.png")
        Image.fromarray(100 * mask + random.integers(0, 30, mask.shape, np.uint8)).save(
            folder / f"source/images/{at}.png"
        )
    return packed(folder, "task=segment", "questions=[1,2]", "group=none", "size=20")


@pytest.mark.slow
def test_mask_values_are_questions_with_a_folder_of_masks_each(one_rank, organs, tmp_path):
    keys = "train.steps=80", "sen.validations=2", "augment.intensity=0", "data.crop=16", "run.report=true"
    run, source = one_rank.train(organs.root, tmp_path / "run", *keys), organs.root.parent / "source"
    write_predictions(PredictConfig(str(run), f"{source}/images", f"{tmp_path}/out"))
    for value in (1, 2):
        dice = []
        for name in (name.rpartition("/")[2] for name in organs.sources("test")):
            found = np.asarray(Image.open(tmp_path / f"out/masks/{value}/{name}")) > 0
            true = np.asarray(Image.open(f"{source}/masks/{name}")) == value
            dice.append(2 * (found & true).sum() / (found.sum() + true.sum()))
        assert (
            0.7
            < np.mean(dice)
            == pytest.approx(summary(run)["questions"][str(value)]["test"]["dice"], abs=1e-3)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("data", "more"), [("findings", "folds=2"), ("organs", "folds=1")])
def test_workers_and_stage_change_nothing(one_rank, two_ranks, request, tmp_path, data, more):
    root = request.getfixturevalue(data).root
    one = one_rank.train(root, tmp_path / "one", *SHORT, more)
    two = two_ranks.train(root, tmp_path / "two", *SHORT, more, "zero.stage=3")
    assert edits_made(one) == edits_made(two) != []
    assert losses(one) == pytest.approx(losses(two), abs=1e-4)
    assert summary(one)["test"] == pytest.approx(summary(two)["test"], abs=1e-3)


def test_a_field_may_hold_its_own_name(tmp_path):
    rows = (f"{at / 7},{['smoker', 'never'][at % 3 > 0]},{at % 2}\n" for at in range(60))
    (tmp_path / "source.csv").write_text("x,smoker,label\n" + "".join(rows))
    assert list(packed(tmp_path, "positive=1", source=".csv").preprocessing.rows.columns) == ["x", "smoker"]
