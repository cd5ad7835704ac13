"""Default runs on tables and texts, beside LightGBM and logistic regression on the same splits.

usage: python -m benchmarks.rows SOURCES OUT [SET ...]

Each seed has its own split. No default was chosen on the four tables.
"""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, early_stopping
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import StandardScaler
from statsmodels import datasets

from benchmarks.runs import SEEDS, SideBySide, command, row, saved, table


def labelled_tables(sources: Path) -> Iterator[tuple[str, pd.DataFrame, pd.Series]]:
    digits = load_digits(as_frame=True)
    yield "digits", digits.data, digits.target >= 5
    for name, column in (("fair", "affairs"), ("anes96", "vote"), ("randhie", "mdvis")):
        frame = getattr(datasets, name).load_pandas().data.sample(frac=1, random_state=0)
        yield name, frame.drop(columns=[column, "logpopul"], errors="ignore"), frame[column] > 0
    # Its rows repeat, a person per year, and trees learn to recognise people. Here each stays in one split.
    people = frame.groupby(list(frame.columns.drop(column))).ngroup()
    yield "randhie_by_person", frame.drop(columns=column).assign(person_id=people), frame[column] > 0
    texts = pd.read_csv(sources / "sms_spam.tsv", sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)
    yield "sms_spam", texts[["message"]], texts["label"] == "spam"


def peers(cases: pd.DataFrame, data: Path) -> dict[str, float]:
    """The test AUC of each peer's candidate with the least validation loss."""
    cases = cases.drop(columns="person_id", errors="ignore")
    samples = pd.read_csv(data / "samples.csv")
    samples["row"] = samples["source"].str.rpartition(":")[2].astype(int) - 1
    parts = [samples[samples["split"] == split] for split in ("train", "val", "test")]
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), min_df=5)
    scaler, cells = (characters, cases["message"]) if "message" in cases else (StandardScaler(), cases)
    scaler.fit(cells.iloc[parts[0]["row"]])
    train, val, test = ((scaler.transform(cells.iloc[part["row"]]), part["label"]) for part in parts)
    stopping = {"eval_X": val[0], "eval_y": val[1], "callbacks": [early_stopping(50, verbose=False)]}
    trees = {"n_estimators": 1000, "learning_rate": 0.05, "colsample_bytree": 0.5, "verbose": -1, "n_jobs": 1}
    candidates = {
        "boosting": [LGBMClassifier(num_leaves=n, **trees).fit(*train, **stopping) for n in (4, 12, 31)],
        "linear": [LogisticRegression(alpha=1 / c, max_iter=2000).fit(*train) for c in (0.1, 1, 10, 100)],
    }
    best = {
        name: min(models, key=lambda model: log_loss(val[1], model.predict_proba(val[0])))
        for name, models in candidates.items()
    }
    return {name: roc_auc_score(test[1], model.predict_proba(test[0])[:, 1]) for name, model in best.items()}


def main(sources: Path, out: Path, names: list[str]) -> None:
    (out := out / "rows").mkdir(parents=True, exist_ok=True)
    table("Set", "Rows", "pnpscale", "LightGBM", "Logistic regression")
    with SideBySide() as pool:
        for name, cases, labels in (
            each for each in labelled_tables(sources) if each[0] in names or not names
        ):
            cases.assign(label=np.where(labels, "yes", "no")).to_csv(
                source := out / f"{name}.csv", index=False
            )
            packs = [out / f"{name}-data-{seed}" for seed in SEEDS]
            for seed, data in zip(SEEDS, packs, strict=True):
                if not (data / "dataset.json").exists():
                    command("pack", f"source={source}", f"out={data}", "positive=yes", f"seed={seed}")
            runs = pool.seeds(out / f"{name}-data-{{seed}}", out / name, plain=False)
            theirs = [saved(data.with_suffix(".json"), peers, cases, data) for data in packs]
            ours = mean(run.result()["test"]["auc"] for run in runs)
            row(name, len(cases), ours, *(mean(each[peer] for each in theirs) for peer in theirs[0]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:])
