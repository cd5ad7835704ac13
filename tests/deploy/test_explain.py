"""Explanations, where the right one is known."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pnpscale
from pnpscale.config.deploy import PredictConfig
from pnpscale.data.phantoms import generate, pack_phantoms
from pnpscale.deploy.predict import write_predictions
from pnpscale.system.storage import locate
from tests.data.examples import pack_files, two_classes
from tests.rows import note, pack_table, write_table

pytestmark = pytest.mark.slow


def peak(answer):
    return np.unravel_index(answer.map.argmax(), answer.map.shape)


def test_maps_point_at_the_phantoms_lesions(one_rank, tmp_path):
    data = pack_phantoms(locate(tmp_path / "data"), {"train": 1500, "val": 60, "calibration": 60}).root
    keys = (
        "train.steps=150",
        "train.batch_size=32",
        "model.stem_width=12",
        "model.token_width=32",
        "sen.validations=2",
    )
    model, cases = (
        pnpscale.load(one_rank.train(data, tmp_path / "run", *keys)),
        generate(80, np.random.default_rng(7)),
    )
    pairs = zip(model.predict(cases.images, explain=True), cases.masks, strict=True)
    misses = [
        np.linalg.norm(np.argwhere(mask).mean(0) - peak(answer))
        for answer, mask in pairs
        if mask.any() and answer.probability > 0.5
    ]
    assert len(misses) > 15
    assert np.mean(np.array(misses) < 4) > 0.85  # pointing at the middle would be right in a fifth


@pytest.mark.parametrize("is_frozen", [False, True])
def test_maps_expose_a_mark_in_the_corner(one_rank, tiny, tmp_path, is_frozen):
    files = {name: image // 2 for name, image in two_classes(60).items()}
    for name, image in files.items():
        image[1:6, -6:-1] |= 255 * name.startswith("ill")
    dataset, _ = pack_files(tmp_path, files, positive=["ill"], size=32, group="none")
    keys = [*tiny, "model.tokens=16"] if is_frozen else []
    run = one_rank.train(dataset.root, tmp_path / "run", "train.steps=150", "sen.validations=2", *keys)
    answers = pnpscale.load(run).predict(tmp_path / "source/ill", explain=True)
    assert np.mean([row < 8 and column >= 24 for row, column in map(peak, answers)]) > 0.9
    write_predictions(
        PredictConfig(str(run), f"{tmp_path}/source/ill/0.png", f"{tmp_path}/out", explain=True)
    )
    red, _, blue = np.moveaxis(np.asarray(Image.open(tmp_path / "out/maps/0.png")).astype(int), 2, 0)
    assert (red - blue)[:6, -6:].mean() > 60 + abs(red - blue)[16:, :16].mean()


def test_contributions_name_the_field_and_the_word_that_decide(one_rank, tmp_path):
    random, cases = np.random.default_rng(0), []
    for at in range(400):
        high, word = at % 4 == 1, "fever" if at % 4 == 3 else "calm"
        fields = {"dose": round(random.normal(5 * high), 2), "weight": round(random.normal(), 2)}
        cases.append(fields | {"note": note(random, word), "label": "ill" if at % 2 else "well"})
    pack_table(write_table(tmp_path / "a.csv", cases), tmp_path / "data", "positive=ill", "text_column=note")
    run = one_rank.train(tmp_path / "data", tmp_path / "run", "train.steps=400", "sen.validations=2")
    write_predictions(
        PredictConfig(
            str(run), str(write_table(tmp_path / "b.csv", cases[1:40:2])), f"{tmp_path}/out", explain=True
        )
    )
    table = pd.read_csv(tmp_path / "out/maps/contributions.csv")
    strongest = table.loc[table.groupby("source", sort=False)["contribution"].idxmax(), "part"]
    assert strongest.tolist() == ["dose", "fever"] * 10
    assert table.query("source == 'b.csv:1'")["part"].tolist() == [
        "dose",
        "weight",
        *cases[1]["note"].split(),
    ]
