import csv
import re
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest

from pnpscale.data.dataset import SPLITS
from pnpscale.decode.cells import read_cells
from pnpscale.decode.files import list_files
from pnpscale.decode.numbers import Numbers
from pnpscale.decode.tables import read_blocks
from pnpscale.system.errors import UserError
from tests.harness import reader_of
from tests.rows import clinic, draw, pack_table, write_table

KEYS = "label_column=outcome", "positive=ill"


def contents(dataset):
    arrays = [
        reader_of(dataset, split, False).read(np.arange(dataset.splits[split].samples)) for split in SPLITS
    ]
    return dataset.preprocessing.rows.fields, [
        [each["labels"].tolist(), *(a.tolist() for a in each.values())] for each in arrays
    ]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return pack_table(write_table(folder / "t.csv", clinic()), folder / "out", *KEYS)


def test_columns_get_their_kinds_and_statistics_come_from_the_training_split(clean):
    rows = clean.preprocessing.rows
    assert rows.columns == {"dose": "number", "weight": "number", "site": "category", "note": "text"}
    assert rows.id_column == "record_id"
    weights = [clinic()[int(source.partition(":")[2]) - 1]["Weight"] for source in clean.sources("train")]
    assert rows.fields[1].centre == pytest.approx(np.median(weights))
    assert rows.fields[1].centre != pytest.approx(np.median([row["Weight"] for row in clinic()]))


def with_commas(text):
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text)


VARIANTS = {
    "semicolons and decimal commas": (";", with_commas),
    "grouped digits": (";", lambda text: re.sub(r";(\d)(\d{3}),", r";\1.\2,", with_commas(text))),
    "tabs": ("\t", str),
    "a byte-order mark": (",", lambda text: "\ufeff" + text),
    "upper case": (",", str.upper),
    "empty rows": (",", lambda text: "\n" + text.replace("\nr5", "\n,,,,,\n\nr5")),
    "titles": (",", lambda text: "Clinic export, 2024\nOutcomes,,,,,\n\n" + text),
    "a repeated header": (",", lambda text: text.replace("\nr50,", f"\n{text.splitlines()[0]}\nr50,")),
    "a full stop after a label": (",", lambda text: text.replace(",ill\n", ",ill.\n", 1)),
    "empty columns": (",", lambda text: text.replace("\n", ",,\n")),
    "another word for missing": (",", lambda text: text.replace(",,", ",N/A,")),
}


@pytest.mark.parametrize("variant", [*VARIANTS, "parquet"])
def test_a_table_as_people_save_it_packs_as_the_clean_one(clean, tmp_path, variant):
    if variant == "parquet":
        path = tmp_path / "t.parquet"
        pd.DataFrame(clinic()).replace("", np.nan).infer_objects().to_parquet(path)
    else:
        separator, change = VARIANTS[variant]
        path = write_table(tmp_path / "t.csv", clinic(), delimiter=separator)
        path.write_text(change(path.read_text("utf-8")), "utf-8")
    assert contents(pack_table(path, tmp_path / "out", *KEYS)) == contents(clean)


@pytest.mark.parametrize(
    ("cells", "separator", "value"),
    [
        (["1,234", "2,5"], ";", 1.234),
        (["1,234", "2.5"], ";", 1234),
        (["1.234", "2,5"], ";", 1234),
        (["1.234"], ",", 1.234),
        (["0,125"], ",", 0.125),
        (["−1 234,5 €"], ";", -1234.5),
        (["12%"], ",", 12),
        (["($1,234.50)"], ",", -1234.5),
        (["2,5-"], ";", -2.5),
        (["1,5E-03"], ";", 0.0015),
        *(([text], ",", None) for text in ("1e999", "inf", "1_0", "1.2.3", ".", "12 3", "<a", "(.)", "1-2")),
    ],
)
def test_a_number_is_read_by_what_the_file_shows(cells, separator, value):
    assert Numbers("t", cells, separator, None).value(cells[0]) == value


@pytest.mark.parametrize(("cell", "separator"), [("1,234", ","), ("1,234", ";"), ("1.234", ";")])
def test_an_ambiguous_number_is_not_guessed(cell, separator):
    with pytest.raises(UserError, match="decimal="):
        Numbers("t", [cell, "7"], separator, None).value(cell)
    assert Numbers("t", [cell], separator, cell[1]).value(cell) == 1.234


@pytest.mark.parametrize("quoting", [csv.QUOTE_NONE, csv.QUOTE_MINIMAL])
def test_quotes_in_tsv_swallow_no_row(tmp_path, quoting):
    rows = clinic()
    rows[3]["Note"], rows[9]["Note"] = '"it opens here', 'and closes here"'
    quote = None if quoting == csv.QUOTE_NONE else '"'
    path = write_table(tmp_path / "t.tsv", rows, delimiter="\t", quoting=quoting, quotechar=quote)
    assert sum(split.samples for split in pack_table(path, tmp_path / "out", *KEYS).splits.values()) == len(
        rows
    )


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (
            lambda text: text.replace("\nr7,", "\nr7,~0"),
            [],
            r"t.csv:8: '~0.*' in the column 'dose' is not a number",
        ),
        (lambda text: text.replace("\nr8,", ",more\nr8,"), [], "t.csv:8: it has more cells"),
        (lambda text: text.replace("\nr7,", '\nr7,"'), [], "quote left open"),
        (lambda text: text.replace("Weight", "DOSE"), [], "several columns named dose"),
        (lambda text: text.splitlines()[0], [], "no rows below its header"),
        (lambda text: "", [], "is empty"),
        (str, ["columns=[dose,height]"], "columns=height is not one of"),
        (str, ["columns=[outcome]"], "cannot be an input"),
        (str, ["group=ward"], "no column 'ward'"),
    ],
)
def test_a_mistake_is_named(tmp_path, change, keys, message):
    path = write_table(tmp_path / "t.csv", clinic())
    path.write_text(change(path.read_text()))
    with pytest.raises(UserError, match=message):
        pack_table(path, tmp_path / "out", *KEYS, *keys)


def test_ids_leaks_repeats_and_cut_texts_are_reported(tmp_path, capsys):
    rows = [
        row | {"Serial": 100 + 3 * at, "Drug": "<b>" + row["Outcome"], "Patient": at // 3}
        for at, row in enumerate(clinic())
    ]
    rows[0]["Note"] = "long " * 99
    dataset = pack_table(
        write_table(tmp_path / "t.csv", [*rows, rows[5]]), tmp_path / "out", *KEYS, "text_length=40"
    )
    out, audit = capsys.readouterr().out, (dataset.root / "audit.html").read_text()
    for finding in (
        "serial",
        "looks like an id",
        "the column drug alone",
        "1 of 121 are cut",
        "2 rows are duplicates",
    ):
        assert finding in out
        assert finding in audit
    assert "&lt;b&gt;ill" in audit
    assert not {"serial", "patient"} & set(dataset.preprocessing.rows.columns)
    patients = [{(int(name[6:]) - 1) // 3 for name in dataset.sources(split)} - {40} for split in SPLITS]
    assert sum(map(len, patients)) == 40


def test_a_measurement_is_no_id_and_a_grade_with_words_is_a_category(tmp_path):
    rows = [
        {
            "Shock index": row["Weight"] if at % 4 else "unknown",
            "Stage": ("1", "2", "3+")[at % 3],
            "Outcome": row["Outcome"],
        }
        for at, row in enumerate(clinic())
    ]
    dataset = pack_table(write_table(tmp_path / "t.csv", rows), tmp_path / "out", *KEYS)
    assert dataset.preprocessing.rows.columns == {"shock_index": "number", "stage": "category"}


def test_a_subject_is_a_patient_unless_it_is_a_text_and_a_header_is_required(tmp_path):
    rows = [{"Subject": row["Note"], "Outcome": row["Outcome"]} for row in clinic()]
    path = write_table(tmp_path / "t.csv", rows)
    assert pack_table(path, tmp_path / "out", "positive=ill").preprocessing.rows.columns == {
        "subject": "text"
    }
    path.write_text(path.read_text().partition("\n")[2])
    with pytest.raises(UserError, match="no header"):
        pack_table(path, tmp_path / "out", "positive=ill")


def test_columns_can_be_chosen(tmp_path):
    path = write_table(tmp_path / "t.csv", clinic())
    for keys, kinds in (
        (
            ["columns=[Record ID,dose]", "text_column=Note"],
            {"record_id": "category", "dose": "number", "note": "text"},
        ),
        (["exclude=[note,site]", "categorical=dose"], {"dose": "category", "weight": "number"}),
    ):
        assert pack_table(path, tmp_path / "out", *KEYS, *keys).preprocessing.rows.columns == kinds


def test_an_unseen_category_is_as_a_missing_one_and_any_text_can_be_spelled(clean):
    rows = clean.preprocessing.rows
    unseen, missing, seen = (
        rows.encode({"dose": 1.0} | site)[0] for site in ({"site": "moon"}, {}, {"site": "east"})
    )
    assert unseen.tolist() == missing.tolist() != seen.tolist()
    assert (
        rows.describe(*rows.encode({"note": "Жар 39°", "dose": 7.5, "site": "east"})[:2])
        == "жар 39°; dose 7.5; site east"
    )


def test_a_row_may_lack_its_image_but_not_name_one_that_is_not_there(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        row | {"Scan": draw(tmp_path / "scans" / f"{at}.png", random, at % 2) if at % 4 else ""}
        for at, row in enumerate(clinic(60))
    ]
    rows[1]["Scan"] = "C:\\old\\scans\\1.PNG"
    dataset = pack_table(write_table(tmp_path / "t.csv", rows), tmp_path / "out", *KEYS, "size=16")
    inputs = reader_of(dataset, "train", False).read(np.arange(dataset.splits["train"].samples))
    expected = [int(name[6:]) % 4 != 1 for name in dataset.sources("train")]
    assert inputs["pictured"].tolist() == inputs["images"].any((1, 2, 3)).tolist() == expected
    keys = f"labels={tmp_path}/t.csv", "text_column=note", "size=16"
    assert pack_table(tmp_path / "scans", tmp_path / "other", *KEYS, *keys).fingerprint == dataset.fingerprint
    (tmp_path / "scans" / "2.png").unlink()
    with pytest.raises(UserError, match=r"t.csv:3: there is no image 'scans/2.png'"):
        pack_table(tmp_path / "t.csv", tmp_path / "out", *KEYS)


def test_a_table_read_in_blocks_gives_the_same_cells(tmp_path, monkeypatch):
    """Only the last row tells that the comma is the decimal mark."""
    (path := tmp_path / "a.csv").write_text(
        "Title\n\ndose;note\n" + '1,250;"a\nb"\n' * 9 + "dose;note\n0,5;c\n"
    )
    monkeypatch.setattr("pnpscale.decode.tables._BLOCK_CELLS", 4)
    blocks = partial(read_blocks, list_files(str(path))[0], ["dose"])
    found = [
        (table.source(row), cells) for table, row, cells, _ in read_cells(blocks, {"dose": "number"}, None)
    ]
    assert len(list(blocks())) == 4
    assert found == [(f"a.csv:{at}", {"dose": 1.25 if at < 10 else 0.5}) for at in range(1, 11)]


def test_a_table_is_packed_alike_in_any_blocks(tmp_path, monkeypatch):
    path = write_table(tmp_path / "t.csv", clinic())
    whole = pack_table(path, tmp_path / "whole", *KEYS)
    monkeypatch.setattr("pnpscale.decode.tables._BLOCK_CELLS", 50)
    in_blocks = pack_table(path, tmp_path / "blocks", *KEYS)
    for file in whole.root.iterdir():
        assert (in_blocks.root / file.name).read_bytes() == file.read_bytes(), file.name


def test_the_cells_of_a_table_stay_out_of_memory(tmp_path, monkeypatch):
    """As Python's strings and numbers they would take over 100 bytes each."""
    monkeypatch.setattr("pnpscale.decode.tables._BLOCK_CELLS", 5000)
    monkeypatch.setattr("pnpscale.packing.shards.LEAST_SHARD_BYTES", 2**16)
    monkeypatch.setattr("pnpscale.packing.column_kinds._SAMPLE", 25)
    values = np.random.default_rng(0).integers(10, 30, (1500, 100)) / 2
    rows = [{f"x{at}": cell for at, cell in enumerate(row)} | {"label": int(row[0] > 9)} for row in values]
    keys = "positive=1", "workers=1"
    pack_table(write_table(tmp_path / "few.csv", rows[:100]), tmp_path / "few", *keys)  # for the imports
    path = write_table(tmp_path / "t.csv", rows)
    tracemalloc.start()
    try:
        pack_table(path, tmp_path / "out", *keys)
        assert tracemalloc.get_traced_memory()[1] < 50 * values.size
    finally:
        tracemalloc.stop()
