"""A trained model through `evaluate`, `calibrate`, `predict`, `export` and its report."""

import contextlib
import dataclasses
import json
import re
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import pnpscale
from pnpscale.band import Band, certify
from pnpscale.config import deploy
from pnpscale.config.cli import parse
from pnpscale.config.pack import PackConfig
from pnpscale.data.phantoms import generate
from pnpscale.deploy.bundle import load_bundle, save_bundle
from pnpscale.deploy.calibrate import calibrate
from pnpscale.deploy.evaluate import evaluate
from pnpscale.deploy.export import export
from pnpscale.deploy.predict import write_predictions
from pnpscale.packing.pack import pack
from pnpscale.run.report import write_run_report
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.data.examples import write_files
from tests.harness import EAGER, summary

pytestmark = pytest.mark.slow
ACTIONS = {
    "evaluate": evaluate,
    "calibrate": calibrate,
    "export": export,
    "predict": write_predictions,
}
ODD_NAME = "=<img src=x onerror=alert(1)>"


def run(name, *arguments):
    ACTIONS[name](parse(name, getattr(deploy, f"{name.title()}Config"), arguments))


@pytest.fixture(scope="module")
def trained(two_ranks, phantoms, tmp_path_factory):
    keys = "train.steps=20", "train.batch_size=50", *EAGER, "run.report=true", "band.epsilon=0.2"
    tasks = {"classify": ["zero.stage=3"], "segment": ["task=segment", "data.crop=28"]}
    return {
        task: two_ranks.train(phantoms, tmp_path_factory.mktemp(task), *keys, *more)
        for task, more in tasks.items()
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Another site's files, and their pack. Its images are larger, harsher and oddly named."""
    folder, cases = tmp_path_factory.mktemp("site"), generate(200, np.random.default_rng(5))
    for number, (image, label) in enumerate(zip(cases.images, cases.labels, strict=True)):
        path = folder / "files" / ("ill" if label else "well") / f"{ODD_NAME}{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((50, 40)).point(lambda value: 3 * value - 230).save(path)
    pack(
        PackConfig(f"{folder}/files", f"{folder}/packed", positive=["ill"], size=32, group="none", workers=1)
    )
    return folder


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_evaluate_in_one_process_repeats_what_the_ranks_reported(trained, phantoms, tmp_path, task):
    run("evaluate", f"model={trained[task]}", f"data.path={phantoms}", f"out={tmp_path}")
    metrics, reported = json.loads((tmp_path / "metrics.json").read_text()), summary(trained[task])["test"]
    for name in ("loss", "auc", "accuracy", "undecided", "fpr", "fnr", "unfamiliar"):
        assert metrics[name] == pytest.approx(reported[name], abs=1e-3)
    assert (
        metrics["intervals"].keys() == reported["intervals"].keys() >= {"accuracy", "youden_j", "fpr", "fnr"}
    )
    shifted = json.loads((trained[task] / "report/assessment.json").read_text())["shifted"]
    table = pd.read_csv(tmp_path / "report/shifts.csv", index_col="shift")
    assert table["auc"].to_dict() == pytest.approx(
        {name: row["auc"] for name, row in shifted.items()}, abs=0.01
    )


def test_predict_on_files_gives_the_answers_of_evaluate_on_their_pack(trained, site, tmp_path, capsys):
    model = f"model={trained['classify']}"
    run("evaluate", model, f"data.path={site}/packed", "split=all", f"out={tmp_path}")
    run("predict", model, f"source={site}/files", f"out={tmp_path}")
    evaluated, predicted = (
        pd.read_csv(tmp_path / name, index_col="source", keep_default_na=False).sort_index()
        for name in ("cases.csv", "predictions.csv")
    )
    assert len(evaluated) > 190  # the others match a training case by chance
    pd.testing.assert_frame_equal(evaluated.drop(columns="label"), predicted.loc[evaluated.index], atol=1e-6)
    assert (set(predicted["decision"]), set(predicted["certified"])) == ({"undecided"}, {False})
    assert predicted["probability"].between(0, 1).all()
    assert capsys.readouterr().out.count("differ from the calibration cases in") == 2


def test_calibrate_certifies_a_sites_own_cases_and_makes_them_familiar(trained, site, tmp_path):
    keys = f"model={trained['classify']}", f"data.path={site}/packed", f"out={tmp_path}/new"
    with pytest.raises(UserError, match=r"within reach.*split=all"):
        run("calibrate", *keys)
    run("calibrate", *keys, "split=all", "band.epsilon_fn=0.1")
    before, after = (
        pnpscale.load(path).predict(site / "files") for path in (trained["classify"], tmp_path / "new")
    )
    scores = [answer.probability for answer in after]
    assert scores == [answer.probability for answer in before]
    expected = certify(scores, [answer.source.startswith("ill") for answer in after], (0.05, 0.1))
    band = pnpscale.load(tmp_path / "new").band
    assert (band.lower, band.upper, band.limits) == (
        pytest.approx(expected.lower, abs=0.01),
        pytest.approx(expected.upper, abs=0.01),
        (0.05, 0.1),
    )
    unfamiliar = [sum("unlike" in answer.reason for answer in answers) for answers in (before, after)]
    assert unfamiliar[0] > 20 > 3 > unfamiliar[1]
    assert [{answer.certified for answer in answers} for answers in (before, after)] == [{False}, {True}]


@pytest.mark.parametrize(
    ("command", "keys", "message"),
    [
        ("calibrate", ["split=val"], "took part in training"),
        ("evaluate", ["split=calibration"], "took part in training or calibrating"),
        ("calibrate", ["out={run}/model"], "already holds a model"),
        ("evaluate", ["out={run}"], "overwritten"),
        ("evaluate", ["data.path={stored}"], "size=32 channels=1"),
    ],
)
def test_mistakes(trained, phantoms, tmp_path, request, command, keys, message):
    places = {"run": trained["classify"], "stored": request.config.rootpath / "tests/stored/1/data"}
    keys = [
        f"model={places['run']}",
        f"data.path={phantoms}",
        f"out={tmp_path}",
        *(key.format(**places) for key in keys),
    ]
    with pytest.raises(UserError, match=message):
        run(command, *keys)


def test_cases_like_the_calibration_cases_are_certified_at_any_prevalence(trained):
    model, cases = pnpscale.load(trained["classify"]), generate(1500, np.random.default_rng(3))
    for batch in (cases.images, cases.images[:30], cases.images[cases.labels == 1]):
        assert {(answer.certified, answer.shift) for answer in model.predict(batch)} == {(True, "")}


def files_of(folder, cases, names=("well", "ill")):
    pairs = enumerate(zip(cases.images, cases.labels, strict=True))
    return write_files(folder, {f"{names[min(label, 1)]}/{at}.png": image for at, (image, label) in pairs})


def test_a_model_knows_its_cases_and_its_audit_in_any_pack(one_rank, tmp_path, capsys):
    cases = generate(300, np.random.default_rng(7))
    cases.images[cases.labels > 0] //= 2  # a shortcut
    source, keys = files_of(tmp_path / "files", cases), {"positive": ["ill"], "size": 32, "group": "none"}
    first, second = (pack(PackConfig(source, f"{tmp_path}/{seed}", seed=seed, **keys)) for seed in (0, 1))
    model = one_rank.train(first.root, tmp_path / "run", "train.steps=4", "run.report=true")
    write_run_report(locate(model))
    assert "shortcut" in summary(model)["audit"][0] in pnpscale.load(model).description.provenance["audit"]
    assert "Possible shortcut" in (model / "report.html").read_text()
    unseen, trained_on = set(first.sources("test")), {*first.sources("train"), *first.sources("val")}

    run("evaluate", f"model={model}", f"data.path={second.root}", "split=all", f"out={tmp_path}/e")
    evaluated = set(pd.read_csv(tmp_path / "e/cases.csv")["source"])
    assert evaluated <= unseen and len(unseen - evaluated) < 4
    assert "Left out" in capsys.readouterr().out
    with pytest.raises(UserError, match="Left out"):
        run("calibrate", f"model={model}", f"data.path={second.root}", "split=all", f"out={tmp_path}/c")

    later = summary(one_rank.train(second.root, tmp_path / "later", "train.steps=1", f"init={model}"))
    met = len(trained_on.intersection(second.sources("test")))
    assert (
        met <= later["left_out"]["test"] == second.splits["test"].samples - later["test"]["cases"] < met + 3
    )
    run("export", f"model={model}", f"out={tmp_path}")
    assert load_bundle(locate(model)).known[0].bits.tobytes() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("names", "positive", "refused"),
    [(("well", "ill"), "well", True), (("no", "yes"), "no", True), (("no", "yes"), "yes", False)],
)
def test_another_meaning_of_p_is_refused_and_another_name_is_not(bright, tmp_path, names, positive, refused):
    source = files_of(tmp_path / "files", brightened(200, 1), names)
    data = pack(PackConfig(source, f"{tmp_path}/data", positive=[positive], size=32, group="none")).root
    for command in ("evaluate", "calibrate"):
        with pytest.raises(UserError, match="another meaning") if refused else contextlib.nullcontext():
            run(command, f"model={bright}", f"data.path={data}", "split=all", f"out={tmp_path}/{command}")
        assert (tmp_path / command).exists() != refused


def brightened(count, seed):
    cases = generate(count, np.random.default_rng(seed))
    cases.images[cases.labels > 0, 8:24, 8:24] = 250
    return cases


@pytest.fixture(scope="module")
def bright(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bright")
    source = files_of(folder / "files", brightened(150, 0))
    data = pack(PackConfig(source, f"{folder}/data", positive=["ill"], size=32, group="none")).root
    return one_rank.train(data, folder / "run", "train.steps=30")


def test_the_figures_of_masks_hold_for_the_files_as_written(one_rank, tmp_path):
    """Each mask has a square, and a line that is too thin for the packed size."""
    random, files = np.random.default_rng(0), {}
    for at in range(200):
        mask, (y, x) = np.zeros((64, 80), np.uint8), random.integers(40, size=2)
        mask[y : y + 16, x : x + 16] = mask[random.integers(64)] = 255
        image = mask // 2 + random.integers(100, size=mask.shape, dtype=np.uint8)
        files |= {f"images/{at}.png": image, f"masks/{at}.png": mask}
    source = write_files(tmp_path / "files", files)
    data = pack(PackConfig(source, f"{tmp_path}/data", task="segment", size=16, val_fraction=0.25))
    result = summary(one_rank.train(data.root, tmp_path / "run", "train.steps=60"))
    names = data.sources("test")
    test = write_files(tmp_path / "test", {name: files[name] for name in names})
    run("predict", f"model={tmp_path}/run", f"source={test}", f"out={tmp_path}/out")
    truth = np.stack([files[name.replace("images", "masks")] > 0 for name in names])
    best, band = (
        np.stack([Image.open(tmp_path / "out" / kind / name) for name in names])
        for kind in ("masks", "bands")
    )
    written = {
        "dice": np.mean(2 * (truth & (best > 0)).sum((1, 2)) / (truth.sum((1, 2)) + (best > 0).sum((1, 2)))),
        "fnr": np.mean((truth & (band == 0)).sum((1, 2)) / truth.sum((1, 2))),
        "undecided": (band == 128).mean(),
    }
    assert {name: result["test"][name] for name in written} == pytest.approx(written, abs=1e-3)
    assert 0.5 < written["dice"] < 0.9
    assert result["band"]["certified"] and result["band"]["unit"] == "pixels"
    assert written["fnr"] < result["band"]["epsilon"] and written["undecided"] < 0.15


def test_evaluate_says_when_cases_contradict_the_certificate(trained, site, tmp_path, capsys):
    bundle = load_bundle(locate(trained["classify"]))
    eager = dataclasses.replace(bundle.description, band=Band(0, 0, 0.05, 0.1, True, 99, 99))
    save_bundle(locate(tmp_path / "eager"), eager, bundle.model.state_dict())
    for model, found in ((trained["classify"], False), (tmp_path / "eager", True)):
        run("evaluate", f"model={model}", f"data.path={site}/packed", "split=all", f"out={tmp_path}/out")
        page = (tmp_path / "out/report.html").read_text()
        assert ("CONTRADICT" in capsys.readouterr().out) == ("CONTRADICT" in page) == found
        assert "&lt;img src=x" in page
        assert ODD_NAME not in page


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_inputs_unlike_the_training_data_are_undecided(trained, task):
    model, random = pnpscale.load(trained[task]), np.random.default_rng(0)
    strange = [
        np.zeros((32, 32), np.uint8),
        np.full((40, 40), 115, np.uint8),
        random.integers(256, size=(32, 32), dtype=np.uint8),
    ]
    for answer in model.predict(strange):
        assert (answer.decision, answer.reason) == ("undecided", "unlike the training data")
        assert answer.mask is None or (answer.band_mask == 128).all()
    assert sum("unlike" in answer.reason for answer in model.predict(generate(300, random).images)) <= 6


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_onnx_answers_as_predict_does_for_any_batch(trained, tmp_path, task):
    run("export", f"model={trained[task]}", f"out={tmp_path}")
    session, images = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        generate(9, np.random.default_rng(1)).images,
    )
    images[3] = 0
    probabilities, decisions, unfamiliar = session.run(None, {"images": images[..., None]})
    answers = pnpscale.load(trained[task]).predict(images)
    assert probabilities.reshape(9, -1).max(1) == pytest.approx(
        [answer.probability for answer in answers], abs=1e-5
    )
    assert np.flatnonzero(unfamiliar).tolist() == [3]
    if task == "classify":
        assert [("not-P", "undecided", "P")[decision] for decision in decisions] == [
            a.decision for a in answers
        ]
    else:
        assert (np.array([0, 128, 255])[decisions] == [answer.band_mask for answer in answers]).mean() > 0.999
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_a_runs_report_is_self_contained_and_its_figures_have_their_data(trained, task):
    folder = trained[task]
    write_run_report(locate(folder))
    page, result = (folder / "report.html").read_text(), summary(folder)
    assert f"left <b>{result['test']['undecided']:.1%}</b>" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    for name in ("scores", "roc", "reliability", "risk_coverage", "loss", "growth", "cost"):
        assert ElementTree.parse(folder / f"report/{name}.svg").getroot().tag.endswith("svg")
    assert page.count("<svg") == 7 + (task == "classify")  # which has a map of its features
    roc, growth = (pd.read_csv(folder / f"report/{name}.csv") for name in ("roc", "growth"))
    assert np.trapezoid(roc["true_positive_rate"], roc["false_positive_rate"]) == pytest.approx(
        result["test"]["auc"], abs=0.01
    )
    assert growth.iloc[-1].drop("step").to_dict() == {
        name: layer["active"] for name, layer in result["layers"].items()
    }
    assert growth["down0"][0] == 2
    assert len(growth) > 1
