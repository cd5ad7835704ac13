"""Splits and classes from folder names, and classes to `Label` values."""

import re
from collections import Counter

from pnpscale.config.pack import PackConfig
from pnpscale.decode.files import fold
from pnpscale.decode.labels import LABEL_NAMES, NAMED_LABELS, Label, label_key
from pnpscale.decode.numbers import readings
from pnpscale.packing.items import Findings, Item, shared_names, split_named
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

UNLABELLED_FOLDERS = {"unlabelled", "unlabeled"}


BLANK = "(blank)"
_NEGATION = re.compile(r"(?<![a-z])(no|not|non|without|absent|neg|negative|free|excluded)(?![a-z])")


def parts_of(cell: str, separators: str = "[|;,]") -> dict[str, str]:
    """By key, the findings that a cell may list, and the whole cell."""
    parts = (part.strip("[](){}'\" ") for part in re.split(separators, cell))
    return {label_key(part): part for part in [*parts, cell] if part}


def classes_in_cells(cells: set[str], config: PackConfig) -> dict[str, str]:
    """One of several findings is enough for P. In doubt, the user must say."""
    named, whole = list(map(label_key, config.positive + config.ambiguous)), set(map(label_key, cells))
    settled = {*named, *map(label_key, config.negative + config.ignore)}
    open_cells = [cell for cell in cells if label_key(cell) not in settled]
    # A mark separates if some cell is made of classes that also stand alone.
    marks = [
        mark
        for mark in (r"\s+", r"[/+&]|\band\b")
        if any(
            len(parts := parts_of(cell, mark)) > 2 and parts.keys() <= whole
            for cell in open_cells
            if not _NEGATION.search(fold(cell))
        )
    ]
    commas_separate = any("," in cell and not readings(cell) for cell in cells)
    classes, unclear = {cell: cell for cell in cells}, []
    for cell in open_cells:
        is_number = bool(readings(cell)) and not (commas_separate and "," in cell)
        parts = (
            {}
            if is_number
            else parts_of(cell, "|".join(["[|;,]", *([] if _NEGATION.search(fold(cell)) else marks)]))
        )
        if found := next((parts[key] for key in named if key in parts), None):
            classes[cell] = found
        elif is_number:
            unclear += [cell] * bool("," in label_key(cell) and parts_of(cell).keys() & set(named))
        elif any(_mentions(part, key) for part in parts_of(cell, "[|;,]") for key in named):
            unclear.append(cell)
    if unclear:
        raise UserError(
            f"These labels contain a class that you named: {short_list(map(repr, unclear), 10)}. "
            "List each in positive=, ambiguous= or negative=, or separate findings with |."
        )
    return classes


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text)) and not _NEGATION.search(text)


def splits_from_folders(items: list[Item]) -> None:
    folders = _varying_folders(items)
    splits = {name: split_named(name) for name in {name for path in folders for name in path}}
    found = [next(filter(None, map(splits.get, path)), None) for path in folders]
    # `test_positive` beside `test_negative`, or `valid` beside `invalid`, are classes.
    if len(set(found)) > 1 and {"train", "test"} & set(found):
        for item, split in zip(items, found, strict=True):
            item.split = item.split or split


def classes_from_folders(items: list[Item], positive: list[str]) -> list[str | None]:
    """Each item's folder at the depth where `positive` occurs, or else at the first depth that varies."""
    wanted = set(map(label_key, positive))
    in_one_name = any(map(split_named, positive))  # as in `train_ill`
    paths = [
        [name for name in path if in_one_name or not item.split or split_named(name) != item.split]
        for item, path in zip(items, _varying_folders(items), strict=True)
    ]
    depths = Counter(at for path in paths for at, name in enumerate(path) if label_key(name) in wanted)
    depth = depths.most_common(1)[0][0] if depths else 0
    return [
        next((name for name in path if label_key(name) in wanted), path[depth] if depth < len(path) else None)
        for path in paths
    ]


def assign_labels(items: list[Item], config: PackConfig, findings: Findings) -> None:
    classes = {label_key(item.category): item.category for item in items if item.category is not None}
    found = short_list(classes.values(), 20)
    if not classes:
        raise UserError(
            "The images are not in class folders, and no label table names them. "
            "Give labels=FILE, or leave out positive= to pack them unlabelled."
        )
    if not config.positive:
        raise UserError(
            f"Say which of the classes mean P, as in positive={min(classes.values())}. The classes are: "
            f"{found}. To pack without labels, give labels=none."
        )
    meanings = dict.fromkeys(UNLABELLED_FOLDERS, Label.IGNORE)
    meanings[BLANK] = NAMED_LABELS[config.blank or "not-P"]
    named: set[str] = set()
    for key, label in (("positive", Label.P), ("ambiguous", Label.AMBIGUOUS), ("ignore", Label.IGNORE)):
        for name in getattr(config, key):
            if label_key(name) not in classes:
                raise UserError(f"{key}={name} is not one of the classes, which are: {found}.")
            if label_key(name) in named:
                raise UserError(f"{name} is named twice among positive=, ambiguous= and ignore=.")
            named.add(label_key(name))
            meanings[label_key(name)] = label
    for item in items:
        if item.category is not None:
            item.label = meanings.get(label_key(item.category), Label.NOT_P)
    clear = {key: int(meanings.get(key, Label.NOT_P)) for key in classes}
    findings.classes = {key: label for key, label in clear.items() if label <= Label.P}
    by_label = {
        label: [name for key, name in classes.items() if meanings.get(key, Label.NOT_P) == label]
        for label in Label
    }
    if not by_label[Label.NOT_P]:
        raise UserError(f"No class is left to mean not-P. The classes are: {found}.")
    decided = (f"{LABEL_NAMES[label]}: {short_list(names, 20)}" for label, names in by_label.items() if names)
    findings.note(f"Classes are read as {'; '.join(decided)}.")


def _varying_folders(items: list[Item]) -> list[list[str]]:
    paths = [item.name.split("/")[:-1] for item in items]
    shared = shared_names(paths)
    return [[name for name in path if name not in shared] for path in paths]
