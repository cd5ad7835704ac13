"""Default runs on a table and on texts, beside logistic regression and gradient boosting on the same splits.

usage: python -m benchmarks.rows SOURCES OUT
"""

import csv
import sys
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.runs import SEEDS, SideBySide, command, row, saved, table


def peer(name: str, cases: np.ndarray, data: Path) -> dict[str, float]:
    """The test AUC of the candidate with the least validation loss."""
    samples = pd.read_csv(data / "samples.csv")
    samples["row"] = samples["source"].str.rpartition(":")[2].astype(int) - 1
    train, val, test = (samples[samples["split"] == split] for split in ("train", "val", "test"))
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), min_df=2)
    scalers = (
        [StandardScaler()] if cases.ndim == 2 else [TfidfVectorizer(), characters][: 1 + (name == "linear")]
    )
    models: list[BaseEstimator] = (
        [LogisticRegression(C=c, max_iter=2000) for c in (0.1, 1, 10, 100)]
        if name == "linear"
        else [
            GradientBoostingClassifier(n_estimators=n, subsample=0.7, max_features=0.2, random_state=0)
            for n in (100, 400)
        ]
    )
    tried = []
    for pipeline in (make_pipeline(scaler, model) for scaler in scalers for model in models):
        pipeline.fit(cases[train["row"]], train["label"])
        on_val, on_test = (pipeline.predict_proba(cases[part["row"]])[:, 1] for part in (val, test))
        tried.append((log_loss(val["label"], on_val), roc_auc_score(test["label"], on_test)))
    return {"auc": min(tried)[1]}


def main(sources: Path, out: Path) -> None:
    out, cancer = out / "rows", load_breast_cancer(as_frame=True)
    out.mkdir(parents=True, exist_ok=True)
    cancer.data.assign(label=cancer.target_names[cancer.target]).to_csv(out / "cancer.csv", index=False)
    texts = pd.read_csv(sources / "sms_spam.tsv", sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)
    sets = {
        out / "cancer.csv": ("malignant", cancer.data.to_numpy()),
        sources / "sms_spam.tsv": ("spam", texts["message"].to_numpy()),
    }
    table("Set", "Seed", "pnpscale", "Logistic regression", "Gradient boosting")
    with SideBySide() as pool:
        for source, (positive, cases) in sets.items():
            packs, cells = [out / f"{source.stem}-data-{seed}" for seed in SEEDS], []
            for seed, data in zip(SEEDS, packs, strict=True):
                if not (data / "dataset.json").exists():
                    command("pack", f"source={source}", f"out={data}", f"positive={positive}", f"seed={seed}")
            runs = pool.seeds(out / f"{source.stem}-data-{{seed}}", out / source.stem, plain=False)
            for seed, data, run in zip(SEEDS, packs, runs, strict=True):
                peers = (
                    saved(out / f"{data.name}-{name}.json", peer, name, cases, data)
                    for name in ("linear", "boosting")
                )
                cells.append([run.result()["test"]["auc"], *(each["auc"] for each in peers)])
                row(source.stem, seed, *cells[-1])
            row(source.stem, "mean", *map(mean, zip(*cells, strict=True)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
