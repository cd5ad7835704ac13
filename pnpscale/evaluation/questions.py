"""What is said of a model that answers several questions. Each also gets the usual report."""

from collections.abc import Mapping
from typing import Any

from upath import UPath

from pnpscale.band import Band
from pnpscale.evaluation.wording import NAMES, figure, guarantee
from pnpscale.render.text import folder_name, short_list

MEANS = ("loss", "auc", "dice", "undecided")  # that are given over all questions
EACH_BY_ITSELF = "Each guarantee is for its question alone, so the chance that some question fails is larger."


def page_folder(out: UPath, question: str) -> UPath:
    """Where its `report.html` lies. A lone question has no name."""
    return out / "report" / folder_name(question) if question else out


def band_lines(bands: Mapping[str, Band]) -> list[str]:
    """Each different guarantee once, with its questions."""
    by_text: dict[str, list[str]] = {}
    for name, band in bands.items():
        too_rare = not band.certified and band.rule != "fixed"
        text = "NOT certified: too few independent cases of a class." if too_rare else guarantee(band)
        by_text.setdefault(text, []).append(name)
    return [*(f"{short_list(names, 20)}. {text}" for text, names in by_text.items()), EACH_BY_ITSELF]


def figure_lines(metrics: Mapping[str, Mapping[str, Any]]) -> list[str]:
    lines = []
    for question, own in metrics.items():
        names = "dice" if "dice" in own else "auc", "undecided", "fpr", "fnr"
        cautions = ["its cases have shifted"] * bool(own["shift"]) + ["CONTRADICTS its band"] * bool(
            own["contradicted"]
        )
        lines.append(
            f"{question}: "
            + ", ".join([*(f"{NAMES[name]} {figure(name, own[name])}" for name in names), *cautions])
        )
    return lines
