import pandas as pd
import pytest

import pnpscale
from tests.rows import clinic

pytestmark = pytest.mark.slow


def test_fit_takes_a_data_frame_shows_progress_and_returns_the_model(tmp_path, capsys):
    frame, out = pd.DataFrame(clinic(200)).replace("", None), tmp_path / "it's ${out}"
    keys = {
        "label_column": "Outcome",
        "positive": "ill",
        "exclude": ["Note"],
        "folds": 1,
        "band.epsilon": 0.3,
    }
    model = pnpscale.fit(frame, out, train={"steps": 100}, run={"report": False}, **keys)
    assert "step    100" in capsys.readouterr().out
    answers = model.predict(frame).to_frame()
    assert list(answers) == ["source", "probability", "decision", "reason", "id", "certified"]
    assert ((answers["probability"] > 0.5) == (frame["Outcome"] == "ill")).mean() > 0.75
    assert pnpscale.load(out).band == model.band and model.band.certified
    again = pnpscale.fit(frame, out, train={"steps": 100}, run={"report": False}, **keys)
    assert "step    100" not in capsys.readouterr().out
    assert again.predict(frame).to_frame().equals(answers)


def test_a_mistake_is_an_ordinary_exception(tmp_path):
    frame = pd.DataFrame(clinic())
    with pytest.raises(pnpscale.UserError, match=r"Did you mean train\.steps"):
        pnpscale.fit(frame, tmp_path, **{"train.step": 1})
    with pytest.raises(pnpscale.UserError, match=r"^positive=sick is not one of the classes"):
        pnpscale.fit(frame, tmp_path, label_column="Outcome", positive="sick")
    with pytest.raises(pnpscale.UserError, match="several columns named outcome"):
        pnpscale.fit(pd.concat([frame, frame["Outcome"]], axis=1), tmp_path, positive="ill")
