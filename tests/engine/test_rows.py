"""Tables, text and mixed inputs, from pack to predict."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import pnpscale
from pnpscale.config.cli import parse
from pnpscale.config.deploy import EvaluateConfig, ExportConfig, PredictConfig
from pnpscale.deploy.bundle import as_tensors, load_bundle
from pnpscale.deploy.evaluate import evaluate
from pnpscale.deploy.export import export
from pnpscale.deploy.predict import write_predictions
from pnpscale.model.operator import in_parts
from pnpscale.run.report import write_run_report
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.harness import SHORT, edits_made, losses, summary
from tests.rows import clinic, draw, note, pack_table, write_table

pytestmark = pytest.mark.slow
KEYS = "label_column=outcome", "positive=ill", "size=16", "text_length=24"
LEARN = (
    "train.batch_size=32",
    "model.token_width=32",
    "sen=fixed",
    "sen.k_max=2",
    "model.depth=1",
    "sen.validations=1",
    "run.report=true",
)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, one_rank):
    """A folder with t.csv, its pack, and a short run on it. Each modality is lacking somewhere."""
    folder, random, rows = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0), clinic(150)
    for at, row in enumerate(rows):
        row["Scan"] = draw(folder / "scans" / f"{at}.png", random, at % 2) if at % 4 else ""
        row |= (
            {"Note": ""}
            if at % 5 == 1
            else dict.fromkeys(("Dose", "Weight", "Site"), "")
            if at % 5 == 2
            else {}
        )
    pack_table(write_table(folder / "t.csv", rows), folder / "data", *KEYS)
    one_rank.train(folder / "data", folder / "run", *SHORT, "run.report=true")
    return folder


def probabilities(answers):
    return [answer.probability for answer in answers]


@pytest.mark.parametrize("stage", [1, 3])
def test_results_do_not_depend_on_workers_and_so_not_on_padding(mixed, two_ranks, tmp_path, stage):
    two_ranks.train(mixed / "data", tmp_path, *SHORT, f"zero.stage={stage}", "train.accumulation=2")
    assert "row_projection" in {layer for _, layer, _, _ in edits_made(tmp_path)}
    assert edits_made(tmp_path) == edits_made(mixed / "run")
    assert losses(tmp_path) == pytest.approx(losses(mixed / "run"), abs=1e-4)


def test_a_row_scores_the_same_alone_in_any_order_and_through_any_interface(mixed, tmp_path, monkeypatch):
    monkeypatch.chdir(mixed)
    model, frame = pnpscale.load(mixed / "run"), pd.read_csv(mixed / "t.csv")
    expected = probabilities(model.predict(mixed / "t.csv"))
    assert len(set(expected)) == len(frame)
    assert probabilities(model.predict(frame)) == pytest.approx(expected, abs=1e-6)
    alone = [model.predict(row)[0] for row in frame.head(10).to_dict("records")]
    assert probabilities(alone) == pytest.approx(expected[:10], abs=1e-6)
    changed = frame.iloc[::-1, ::-1].drop(columns="Outcome").assign(Extra=1).rename(columns=str.upper)
    changed.to_csv(mixed / "new.csv", sep=";", decimal=",", index=False)
    write_predictions(parse("predict", PredictConfig, ["model=run", "source=new.csv", f"out={tmp_path}"]))
    written = pd.read_csv(tmp_path / "predictions.csv")
    assert written["id"].tolist() == frame["Record ID"].tolist()[::-1]
    assert written["probability"].tolist() == pytest.approx(expected[::-1], abs=1e-6)


@pytest.mark.parametrize("name", ["Dose", "dose "])
def test_a_frame_with_two_columns_for_one_field_is_refused(mixed, name):
    model, frame = pnpscale.load(mixed / "run"), pd.DataFrame(clinic(3)).assign(Scan=None)
    assert model.predict(frame.assign(outcome="well")) == model.predict(frame)
    frame.insert(0, name, 1.0, allow_duplicates=True)
    with pytest.raises(UserError, match="several columns named dose"):
        model.predict(frame)


def test_texts_keep_their_order_though_they_are_batched_by_length(one_rank, tmp_path, monkeypatch):
    rows = [row | {"Note": row["Note"] + " so" * (at % 7)} for at, row in enumerate(clinic(150))]
    pack_table(write_table(tmp_path / "t.csv", rows), tmp_path / "data", *KEYS[:2])
    model = pnpscale.load(one_rank.train(tmp_path / "data", tmp_path / "run", "train.steps=2"))
    alone = [model.predict(row)[0].probability for row in rows]
    monkeypatch.setattr("pnpscale.deploy.bundle.MOST_CASES", 3)
    assert np.std(alone) > 1e-3
    assert probabilities(model.predict(rows)) == pytest.approx(alone, abs=1e-6)


@pytest.mark.parametrize("count", [1, 2, 11])
def test_a_training_batch_in_parts_by_length_gives_what_the_whole_does(mixed, count):
    bundle, widths = load_bundle(locate(mixed / "run")), []
    arrays = pnpscale.load(mixed / "run").encode([row | {"Scan": None} for row in clinic(count)])
    (batch,) = bundle.scorer.pieces(bundle.inputs.scaled(as_tensors(arrays)))

    def network(part):
        widths.append(part["symbols"].shape[1])
        return bundle.model(part)

    parts = in_parts(network, bundle.model.architecture, batch)
    torch.testing.assert_close(parts.logits, bundle.model(batch).logits)
    assert widths == sorted(widths) and widths[-1] < batch["symbols"].shape[1]


def test_evaluate_reads_another_pack_with_the_models_own_vocabulary(mixed, tmp_path):
    pack_table(mixed / "t.csv", tmp_path / "data", *KEYS[:3], "seed=5", "text_length=3")
    keys = [f"model={mixed}/run", f"data.path={tmp_path}/data", f"out={tmp_path}/out"]
    evaluate(parse("evaluate", EvaluateConfig, keys))
    expected = {
        answer.source: answer.probability for answer in pnpscale.load(mixed / "run").predict(mixed / "t.csv")
    }
    cases = pd.read_csv(tmp_path / "out" / "cases.csv")
    assert cases["probability"].tolist() == pytest.approx(cases["source"].map(expected).tolist(), abs=1e-6)
    pack_table(mixed / "t.csv", tmp_path / "data", *KEYS, "exclude=dose")
    with pytest.raises(UserError, match="lacks the model's column dose"):
        evaluate(parse("evaluate", EvaluateConfig, keys))


def test_bad_rows_keep_their_place_and_a_missing_column_is_named(mixed):
    model, row = pnpscale.load(mixed / "run"), clinic()[1] | {"Scan": None}
    changes = (
        {},
        {"Dose": "much"},
        {"Scan": "gone.png"},
        {"Weight": 1e9},
        dict.fromkeys(row),
        {"Note": "long " * 99},
    )
    answers = model.predict([row | change for change in changes])
    assert [answer.decision == "unreadable" for answer in answers] == [False, True, True, False, False, False]
    assert ["unlike" in answer.reason for answer in answers[:5]] == [False, False, False, True, True]
    assert [answer.cut for answer in answers] == [False] * 5 + [True]
    with pytest.raises(UserError, match="lacks the column site"):
        model.predict({name: cell for name, cell in row.items() if name != "Site"})


def test_the_exported_graph_takes_what_encode_gives(mixed, tmp_path):
    import onnxruntime

    export(parse("export", ExportConfig, [f"model={mixed}/run", f"out={tmp_path}"]))
    model, session = pnpscale.load(mixed / "run"), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported = session.run(None, model.encode(mixed / "t.csv"))[0]
    assert exported.tolist() == pytest.approx(probabilities(model.predict(mixed / "t.csv")), abs=1e-5)


def planted(one_rank, folder, make_row, steps):
    random = np.random.default_rng(1)
    rows = [make_row(random, folder / "scans" / f"{at}.png") for at in range(700)]
    pack_table(write_table(folder / "t.csv", rows), folder / "data", *KEYS, "test_fraction=0.3")
    one_rank.train(folder / "data", folder / "run", *LEARN, f"train.steps={steps}", "augment.dropout=0.05")
    return json.loads((folder / "run" / "report" / "assessment.json").read_text())


def test_a_task_that_neither_modality_solves_alone_is_solved_with_both(one_rank, tmp_path):
    def row(random, path):
        ring, fever = random.integers(2, size=2)
        text = note(random, "fever" if fever else "calm")
        return {"scan": draw(path, random, ring), "note": text, "outcome": "ill" if ring ^ fever else "well"}

    found = planted(one_rank, tmp_path, row, 400)["modalities"]
    assert found["all"]["auc"] == summary(tmp_path / "run")["test"]["auc"] > 0.95
    assert max(found[f"only the {name}"]["auc"] for name in ("image", "text")) < 0.65


def test_a_characteristic_is_recognised_as_a_word_or_as_a_shape(one_rank, tmp_path):
    def row(random, path):
        ring, as_word = random.integers(2, size=2)
        scan, text = (
            ("", note(random, "ring" if ring else "cross")) if as_word else (draw(path, random, ring), "")
        )
        return {"scan": scan, "note": text, "outcome": "ill" if ring else "well"}

    (overlap,) = planted(one_rank, tmp_path, row, 150)["overlaps"]
    random = np.random.default_rng(2)
    model, rows = (
        pnpscale.load(tmp_path / "run"),
        [row(random, tmp_path / "new" / f"{at}.png") for at in range(80)],
    )
    right = pd.DataFrame(rows).assign(
        said=probabilities(model.predict(write_table(tmp_path / "new.csv", rows)))
    )
    accuracies = ((right["said"] > 0.5) == (right["outcome"] == "ill")).groupby(right["scan"] == "").mean()
    assert len(accuracies) == 2
    assert accuracies.min() > 0.9
    assert overlap["transfer"] > 0.9
    write_run_report(locate(tmp_path / "run"))
    assert "How far they overlap" in (tmp_path / "run" / "report.html").read_text()


def laboratory(count, seed):
    random = np.random.default_rng(seed)
    levels, smokes = random.lognormal(4.4, 0.3, count).round(), random.random(count) < 0.4
    ill = levels / 25 + smokes + random.normal(size=count) / 2 > 3.9
    others = random.lognormal(0, 1, (count, 2)).round(2)
    return [
        {"level": level, "smokes": "yes" if smoker else "no", "a": a if a > 0.3 else "", "b": b}
        | {"outcome": "ill" if outcome else "well"}
        for level, smoker, (a, b), outcome in zip(levels, smokes, others, ill, strict=True)
    ]


@pytest.fixture(scope="module")
def of_fields(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    pack_table(write_table(folder / "t.csv", laboratory(900, 0)), folder / "data", *KEYS)
    return pnpscale.load(one_rank.train(folder / "data", folder / "run", *LEARN, "train.steps=40"))


def test_usual_rows_are_familiar_and_certified(of_fields):
    answers = of_fields.predict(laboratory(2000, 1))
    assert all(answer.certified for answer in answers)
    assert sum("unlike" in answer.reason for answer in answers) <= 40


@pytest.mark.parametrize(
    ("column", "change", "each_row"),
    [
        ("level", lambda cell: cell / 88, True),
        ("level", lambda cell: "", True),
        ("smokes", lambda cell: cell[0].upper(), True),
        ("smokes", lambda cell: "", True),
        ("a", lambda cell: "", False),  # which is often empty
        ("b", lambda cell: cell / 88, False),  # which is often near 0
    ],
)
def test_other_units_unknown_spellings_and_an_emptied_column_get_no_answer(
    of_fields, column, change, each_row
):
    rows = [row | {column: change(row[column])} for row in laboratory(40, 2)]
    answers = of_fields.predict(rows)
    assert {(answer.decision, answer.certified) for answer in answers} == {("undecided", False)}
    assert f"the column '{column}'" in answers[0].shift
    if each_row:
        assert {(answer.reason, answer.certified) for answer in of_fields.predict(rows[:9])} == {
            ("unlike the training data", False)
        }


def test_the_model_remembers_the_decimal_mark(one_rank, tmp_path):
    rows = [{"dose": f"{1 + at % 7},{100 + at}", "outcome": "ill" if at % 2 else "well"} for at in range(60)]
    table = write_table(tmp_path / "t.csv", rows, delimiter=";")
    pack_table(table, tmp_path / "data", *KEYS, "decimal=,")
    model = pnpscale.load(one_rank.train(tmp_path / "data", tmp_path / "run", "train.steps=1"))
    assert model.predict(table) == model.predict(table, decimal=",")
