"""Labels for several questions: from a column each, or from classes and the findings in a cell."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from pnpscale.config.pack import PackConfig
from pnpscale.decode.cells import MISSING
from pnpscale.decode.labels import NAMED_LABELS, Label, label_key, overall
from pnpscale.decode.tables import column_key
from pnpscale.packing.classes import BLANK, UNLABELLED_FOLDERS, classes_in_cells
from pnpscale.packing.items import Findings, Item
from pnpscale.render.text import folder_name, short_list
from pnpscale.system.errors import UserError

MOST_QUESTIONS = 256
YES = ("1", "yes", "y", "true", "positive", "pos", "present", "x")
NO = ("0", "no", "n", "false", "negative", "neg", "absent")


def check_names(questions: Sequence[str]) -> None:
    if len(questions) > MOST_QUESTIONS:
        raise UserError(f"questions= takes at most {MOST_QUESTIONS}.")
    if len({label_key(folder_name(name)) for name in questions}) < len(questions):
        raise UserError("Two of questions= have the same name, apart from case and punctuation.")


def from_columns(
    items: list[Item], rows: Sequence[tuple[Item, Mapping[str, str]]], config: PackConfig, findings: Findings
) -> None:
    """An empty cell leaves that question out for that case."""
    named = (config.positive or YES, config.ambiguous, config.ignore)
    meanings = dict.fromkeys(() if config.positive else NO, Label.NOT_P)
    meanings |= dict.fromkeys(map(label_key, config.negative), Label.NOT_P)
    for names, label in zip(named, (Label.P, Label.AMBIGUOUS, Label.IGNORE), strict=True):
        meanings |= dict.fromkeys(map(label_key, names), label)
    found: dict[Item, list[set[Label]]] = {item: [set() for _ in config.questions] for item, _ in rows}
    for at, name in enumerate(config.questions):
        for item, row in rows:
            key = label_key(cell := row.get(column_key(name), ""))
            if key not in meanings and key not in MISSING and not config.positive:
                raise UserError(
                    f"The column '{name}' has '{cell}', which is neither yes nor no. "
                    "List it in positive=, negative=, ambiguous= or ignore=."
                )
            if key in meanings or key not in MISSING:
                found[item][at].add(meanings.get(key, Label.NOT_P))
    blank = NAMED_LABELS[config.blank or "unlabelled"]
    for item in items:
        if item not in found:
            findings.problems.append((item.name, "it has no row of labels"))
        elif not config.any_row and any(len(labels) > 1 for labels in found[item]):
            findings.problems.append((item.name, "its rows disagree. If each is a finding, add any_row=true"))
        item.labels = [
            overall(labels or [blank]) for labels in found.get(item, [set()] * len(config.questions))
        ]
    settle(items, config.questions, findings)


def from_classes(items: list[Item], config: PackConfig, findings: Findings) -> None:
    """Each item's `category` is its folder, or its cell."""
    cells, labels = {item.category for item in items if item.category is not None}, []
    if config.positive:
        raise UserError(
            f"questions= names no columns, so leave out positive=. The classes are: {short_list(cells, 20)}."
        )
    others = {BLANK: NAMED_LABELS[config.blank or "unlabelled"]} | dict.fromkeys(
        (*UNLABELLED_FOLDERS, *map(label_key, config.ignore)), Label.IGNORE
    )
    others |= dict.fromkeys(map(label_key, config.ambiguous), Label.AMBIGUOUS)
    for name in config.questions:
        classes = classes_in_cells(cells, dataclasses.replace(config, positive=[name]))
        meanings = others | {label_key(name): Label.P}
        labels.append({cell: meanings.get(label_key(own), Label.NOT_P) for cell, own in classes.items()})
        if Label.P not in labels[-1].values():
            raise UserError(
                f"questions={name} is no class or finding, and not all of questions= are columns. "
                f"The classes are: {short_list(cells, 20)}."
            )
    for item in items:
        item.labels = [own.get(item.category or "", Label.IGNORE) for own in labels]
    settle(items, config.questions, findings)


def settle(items: list[Item], questions: Sequence[str], findings: Findings) -> None:
    """A case's class becomes its rarest finding, since splits take a fair share of each class."""
    counts = (np.array([item.labels for item in items]) == Label.P).sum(0).tolist()
    rarest_first = np.argsort(counts, kind="stable").tolist()
    for item in items:
        item.label = overall(item.labels)
        item.category = next((questions[at] for at in rarest_first if item.labels[at] == Label.P), None)
    listed = (f"{name} {count:,}" for name, count in zip(questions, counts, strict=True))
    findings.note(f"Cases of P: {', '.join(listed)}.")
