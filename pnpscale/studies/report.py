"""What a finished study writes: `trials.csv`, `verdict.json` or `best.yaml`, and `report.html`."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from pnpscale.render.figures import Columns, saved_figure
from pnpscale.render.templates import render
from pnpscale.render.text import labelled
from pnpscale.studies import figures
from pnpscale.studies.claim import Claim
from pnpscale.studies.scaling import scaling_law
from pnpscale.studies.search import Search
from pnpscale.studies.trials import Trial, error_name, write_trials
from pnpscale.system.storage import write_json, write_whole

HALF, WIDE = (4.8, 3.4), (9.6, 2.8)
LEVERS = {
    "capacity": "a larger model",
    "optimization": "a tuned or longer schedule",
    "data": "the last doubling of the data",
}


def write_study(study: Claim | Search) -> str:
    """Returns the result in a few lines."""
    folder = study.base.folder
    rows, result = write_trials(folder, study.trials), study.conclude()
    values = _claim(study, result) if isinstance(study, Claim) else _search(study, result)
    counts = ", ".join(
        f"{count} {status}" for status, count in Counter(row["status"] for row in rows).items()
    )
    page = render("study.html", **values, result=result, rows=rows, counts=counts)
    write_whole(folder / "report.html", page.encode())
    return labelled(
        {"Result": [values["paragraph"]], "Trials": [counts], "Report": [str(folder / "report.html")]}
    )


def _claim(study: Claim, result: dict[str, Any]) -> dict[str, Any]:
    folder = study.base.folder / "report"
    compared = {arm: trials for arm, trials in study.arms.items() if not arm.startswith("data")}
    runs = _runs([(arm, trial) for arm, trials in compared.items() for trial in trials])
    ladder = {
        trial.folder: trial
        for arm in compared
        if arm.startswith(("grown", "fixed"))
        for trial in compared[arm]
    }
    sizes = _runs([("", trial) for trial in ladder.values()])
    law = scaling_law(np.array(sizes["parameters"]), np.array(sizes["val_error"]))
    write_json(study.base.folder / "verdict.json", result | {"scaling_law": law})
    measured = {lever: own["effect"] for lever, own in result["levers"].items() if own["effect"]}
    effects = {"lever": list(measured)} | {
        key: [own[key] for own in measured.values()] for key in ("value", "low", "high")
    }
    grown = [
        (arm, trial)
        for arm, trials in compared.items()
        if arm.startswith(("grown", "baseline"))
        for trial in trials
    ]
    grown += [(f"post, {labels} labels", trial) for labels, trial in study.controls.items()]
    return {
        "paragraph": verdict_in_words(result),
        "law": law,
        "effects": saved_figure(folder, "effects", effects, partial(figures.effects, result), WIDE),
        "plots": [
            saved_figure(
                folder, name, runs, partial(figures.error_against, name, result["error"], curve), HALF
            )
            for name, curve in (("parameters", law and law["curve"]), ("train_flops", None))
        ],
        "growth": saved_figure(folder, "growth", _histories(grown), figures.histories, WIDE),
    }


def _search(study: Search, result: dict[str, Any]) -> dict[str, Any]:
    folder, trials = study.base.folder / "report", study.trials
    best = next(trial for trial in trials if trial.arm == result["best"])
    kinds = [("frontier" if trial.arm in result["frontier"] else "other", trial) for trial in trials]
    keys = ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in best.changes.items()
    )
    error = error_name(study.base)
    return {
        "paragraph": f"For its cost, {best.arm} did best on validation: {keys}. "
        f"Train it with: python -m pnpscale.train config={study.base.folder / 'best.yaml'}",
        "effects": None,
        "plots": [
            saved_figure(folder, "frontier", _runs(kinds), partial(figures.frontier, error), (9.6, 3.6))
        ],
        "growth": saved_figure(
            folder,
            "growth",
            _histories([(trial.status, trial) for trial in trials]),
            figures.histories,
            WIDE,
        ),
    }


def verdict_in_words(result: dict[str, Any]) -> str:
    smallest, limits, error = result["smallest_effect"], result["limits"], result["error"]
    if limits:
        finding = f"The {error} is lowered by {' and by '.join(LEVERS[lever] for lever in limits)}."
    elif result["verdict"] == "saturated":
        finding = f"No lever lowers the {error} by as much as {smallest:g}."
    else:
        finding = f"No lever is shown to lower the {error} by {smallest:g}."
    if undecided := [LEVERS[lever] for lever in result["undecided"]]:
        finding += (
            f" A gain of {smallest:g} from {' or '.join(undecided)} is not ruled out;"
            " more seeds or test cases would narrow the intervals."
        )
    gains = [
        f"{LEVERS[lever]}, "
        + (
            "{value:z.4f} ({low:z.4f} to {high:z.4f})".format(**own["effect"])
            if own["effect"]
            else "not measured"
        )
        for lever, own in result["levers"].items()
    ]
    cases = "the test split" + " and held-out folds" * result["pooled_folds"]
    return (
        f"The verdict is {result['verdict']}. {finding} "
        f"The gains on {cases} were: {'; '.join(gains)}. "
        f"This holds for runs of {result['steps']:,} steps, "
        f"from a baseline of {result['parameters']['baseline']:,} "
        f"parameters up to {max(result['parameters'].values()):,}."
    )


def _runs(trials: list[tuple[str, Trial]]) -> Columns:
    done = [(arm, trial) for arm, trial in trials if trial.status == "finished"]
    table: Columns = {"arm": [arm for arm, _ in done], "trial": [trial.folder.name for _, trial in done]}
    table |= {name: [trial.summary[name] for _, trial in done] for name in ("parameters", "train_flops")}
    return table | {"val_error": [trial.val_error for _, trial in done]}


def _histories(trials: list[tuple[str, Trial]]) -> Columns:
    points = [
        (arm, trial.folder.name, line["step"], line["parameters"])
        for arm, trial in trials
        for line in trial.validations
    ]
    return {
        name: [point[at] for point in points]
        for at, name in enumerate(("arm", "trial", "step", "parameters"))
    }
