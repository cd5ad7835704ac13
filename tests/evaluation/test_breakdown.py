import json

import numpy as np
import pytest
from scipy.stats import kstest

from pnpscale.band.metrics import Tally
from pnpscale.config.cli import parse
from pnpscale.config.deploy import EvaluateConfig
from pnpscale.deploy.evaluate import evaluate
from pnpscale.evaluation.breakdown import figures_of, paired_test, per_patient, subgroups
from pnpscale.evaluation.lesions import lesion_figures
from pnpscale.system.errors import UserError
from pnpscale.tasks import TASKS
from pnpscale.tasks.scores import Judged
from tests.data.examples import pack_files, rows, two_classes
from tests.rows import clinic, pack_table, write_table

CLASSIFY = TASKS["classify"]()


def judged(probabilities, labels, groups):
    """With a band from 0.4 to 0.6."""
    probabilities, truth = np.array(probabilities), np.eye(3, dtype=int)[labels]
    zones = truth[:, :, None] * np.eye(3, dtype=int)[np.digitize(probabilities, [0.4, 0.6])][:, None]
    tally = Tally(zones, truth[:, :2] * (probabilities >= 0.5)[:, None], np.array(groups))
    return Judged(None, tally, probabilities, None, None, None, tally)


def test_predictive_values_and_confusion_counts():
    cases = judged([0.9, 0.55, 0.2, 0.7, 0.45, 0.1, 0.1], [1, 1, 1, 0, 0, 0, 0], range(7))
    figures = figures_of(CLASSIFY, cases.probabilities, cases.tally)
    assert (figures["ppv"], figures["npv"]) == pytest.approx((2 / 3, 3 / 4))
    assert figures["confusion"]["not-P"] == {
        "not-P": 2,
        "undecided": 1,
        "P": 1,
        "below 0.5": 3,
        "from 0.5": 1,
    }


def test_a_patient_is_p_if_any_case_is_and_has_the_highest_score():
    figures = per_patient(
        CLASSIFY, judged([0.9, 0.1, 0.45, 0.2, 0.3, 0.1], [0, 1, 0, 0, 1, 0], [5, 5, 7, 7, 8, 9])
    )
    assert (figures["cases"], figures["auc"], figures["sensitivity"]) == (4, 0.75, 0.5)
    assert [list(own.values())[:3] for own in figures["confusion"].values()] == [[1, 1, 0], [1, 0, 1]]
    assert per_patient(CLASSIFY, judged([0.9, 0.1], [0, 1], [0, 1])) is None


@pytest.mark.parametrize("copies", [1, 4])
def test_the_paired_test_holds_its_level_and_finds_a_real_difference(copies):
    random, labels = np.random.default_rng(0), np.arange(120) % 2

    def p_value(handicap):
        shared = labels + random.normal(size=120)
        scores = (shared + 0.5 * random.normal(size=120) - less * labels for less in (0, handicap))
        both = (
            judged(*(each.repeat(copies) for each in (1 / (1 + np.exp(-own)), labels, np.arange(120))))
            for own in scores
        )
        return paired_test(CLASSIFY, *both)["p"]

    assert kstest([p_value(0) for _ in range(300)], "uniform").pvalue > 0.01
    assert np.median([p_value(0.6) for _ in range(20)]) < 0.01


def test_subgroups_join_spellings_and_cut_numbers_into_quarters():
    names = {name: own.sum() for name, own in subgroups("sex", ["F", "f", "F", "M", "", "NA"]).items()}
    assert names == {"(missing)": 2, "F": 3, "M": 1}
    ages = subgroups("age", [*map(str, range(20, 60)), "?"])
    assert list(ages) == ["20 to 29", "30 to 39", "40 to 49", "50 to 59", "(missing)"]
    assert (sum(ages.values()) == 1).all()


def test_lesions_are_counted_apart_and_distances_are_in_the_units_of_the_spacing():
    truth, found = np.zeros((2, 30, 30), bool)
    truth[5:15, 5:15] = found[8:18, 5:15] = True
    assert lesion_figures(found, truth, np.array([2.0, 1])) == [1, 1, 6]
    truth[25, 25] = truth[26, 26] = True
    assert lesion_figures(found, truth, np.ones(2))[:2] == [2, 1]
    assert np.isnan(lesion_figures(found & False, truth, np.ones(2))[2])


def test_pack_keeps_a_label_tables_subgroups_and_no_ids(tmp_path):
    files = {name.replace("/", "-"): image for name, image in two_classes(30).items()}
    lines = (f"{name},{name[:3]},{'=AB'[at % 3]},p{at // 2},note {at}" for at, name in enumerate(files))
    table = "\n".join(["file,label,Site Name,patient_id,remark", *lines])
    dataset, samples = pack_files(tmp_path, files | {"labels.csv": table}, positive=["ill"])
    assert dataset.cells(["site name"]) == {
        "site name": ["=AB"[list(files).index(name) % 3] for name in samples]
    }
    with pytest.raises(UserError, match=r"no column 'remark'\. It has: label, site_name\."):
        dataset.cells(["remark"])


@pytest.mark.slow
def test_evaluate_divides_by_columns_and_compares_two_models(one_rank, tmp_path, capsys):
    cases, data = clinic(400), tmp_path / "data"
    pack_table(
        write_table(tmp_path / "a.csv", cases), data, "label_column=outcome", "positive=ill", "exclude=note"
    )
    good, poor = (
        one_rank.train(data, tmp_path / key, "train.steps=100", "sen.validations=2", key)
        for key in ("seed=0", "data.shuffle_labels=true")
    )
    keys = f"model={good}", f"against={poor}", f"data.path={data}", f"out={tmp_path}/out", "by=[Site,weight]"
    evaluate(parse("evaluate", EvaluateConfig, keys))
    metrics, scored = (
        json.loads((tmp_path / "out/metrics.json").read_text()),
        rows(tmp_path / "out/cases.csv"),
    )
    north = [row for name, row in scored.items() if cases[int(name.partition(":")[2]) - 1]["Site"] == "North"]
    right = [(float(row["probability"]) >= 0.5) == (row["label"] == "1") for row in north]
    assert (metrics["by"]["Site"]["North"]["cases"], metrics["by"]["Site"]["North"]["accuracy"]) == (
        len(north),
        np.mean(right),
    )
    assert len(metrics["by"]["weight"]) == 4
    assert metrics["against"]["model"] == pytest.approx(metrics["auc"])
    assert metrics["against"]["p"] < 0.05 and metrics["against"]["interval"][0] > 0
    assert "Site North" in capsys.readouterr().out
    assert all(
        text in (tmp_path / "out/report.html").read_text() for text in ("<td>North", "the other model")
    )
