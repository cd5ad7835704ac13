"""Stratified splits that keep each patient and each set of duplicates on one side."""

import itertools
import math
from collections import Counter, defaultdict
from operator import attrgetter

import numpy as np

from pnpscale.band import cases_needed
from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import SPLITS
from pnpscale.decode.labels import LABEL_NAMES, Label, label_key
from pnpscale.packing.duplicates import joined, numbered
from pnpscale.packing.items import Findings, Item
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

Group = list[Item]


def leave_out_leaks(items: list[Item], findings: Findings) -> list[Item]:
    """Where given splits share a picture or a patient, the split that is used last keeps it."""

    def stage(item: Item) -> int:
        return SPLITS.index(item.split or "train")

    for kind, key in (
        ("a duplicate", lambda item: item.duplicate_set),
        ("the same patient", lambda item: item.patient or item),
    ):
        keepers = {key(item): item for item in sorted(items, key=stage)}
        leaks = {item: keepers[key(item)] for item in items if stage(item) < stage(keepers[key(item)])}
        for split in sorted({str(keeper.split) for keeper in leaks.values()}):
            leaking = [item for item, keeper in leaks.items() if keeper.split == split]
            keys, members = set(map(key, leaking)), [item for item in items if item.split == split]
            findings.warn(
                f"Leak: {sum(key(item) in keys for item in members)} of the {len(members)} {split} "
                f"{findings.noun} have {kind} in another split. {len(leaking)} {findings.noun} of the other "
                "splits were left out; left_out.csv lists them."
            )
        findings.left_out += [
            (item.name, f"{kind} is in {to.split}: {to.name}") for item, to in leaks.items()
        ]
        items = [item for item in items if item not in leaks]
    return items


def make_splits(
    items: list[Item], config: PackConfig, findings: Findings, earlier: dict[Item, str] | None = None
) -> None:
    """Set each item's group, and carve the splits that were not given out of the rest.

    A group with an item that was packed `earlier` keeps its split, and new groups fill what the splits lack.
    """
    _join_groups(items)
    given = {item.split for item in items}
    strata = _strata([item for item in items if item.split in (None, "train")], config.seed)
    if not strata:
        raise UserError(
            f"No {findings.noun} are left to train on. Add resplit=true to disregard the given splits."
        )
    labelled = any(item.label != Label.IGNORE for item in items)
    fractions = {
        "test": config.test_fraction if labelled else 0,
        "calibration": _calibration_fraction(strata, config) if labelled else 0,
        "val": config.val_fraction,
    }
    missing = [split for split in fractions if split not in given]
    folded = next((split for split in missing if split != "calibration"), None)
    if config.fold is not None and not folded:
        raise UserError("fold= has nothing to choose: val and test are both given. Add resplit=true.")
    earlier = {item: split for item, split in (earlier or {}).items() if split in (*missing, "train")}
    if earlier:
        findings.note(f"{len(earlier)} {findings.noun} were packed before, and keep their splits.")
    for label, groups in strata.items():
        total, (groups, kept) = len(groups), _keep_splits(groups, earlier)
        for split in sorted(missing, key=lambda split: split != folded):
            if label == Label.IGNORE and labelled:
                break  # nothing can be measured on them
            if config.fold is not None and split == folded:
                chosen = set(range(config.fold, len(groups), config.folds))
            else:
                wanting = ("train", "val") if split != "val" and "val" in missing else ("train",)
                spare = len(groups) - sum(not kept[other] for other in wanting)
                count = min(math.ceil(fractions[split] * total - 1e-9) - kept[split], spare)
                chosen = {(2 * place + 1) * len(groups) // (2 * count) for place in range(count)}
            _assign([groups[place] for place in chosen], split)
            groups = [group for place, group in enumerate(groups) if place not in chosen]
        _assign(groups, "train")
    if labelled:
        (_check_questions if len(config.questions) > 1 else _check_sizes)(items, config, findings)


def _keep_splits(groups: list[Group], earlier: dict[Item, str]) -> tuple[list[Group], Counter[str]]:
    """Returns the new groups, and how many others each split has. What has trained never gets held out."""
    new, kept = [], Counter[str]()
    for group in groups:
        if splits := [earlier[item] for item in group if item in earlier]:
            _assign([group], split := min(splits, key=SPLITS.index))
            kept[split] += 1
        else:
            new.append(group)
    return new, kept


def _join_groups(items: list[Item]) -> None:
    keys = (attrgetter("duplicate_set"), attrgetter("similar_set"), lambda item: item.patient or item)
    groups = joined([numbered(map(key, items)) for key in keys])
    for item, group in zip(items, groups.tolist(), strict=True):
        item.group = group


def _strata(items: list[Item], seed: int) -> dict[Label, list[Group]]:
    """Groups by label, ordered by class and size and then by chance: even steps take a fair sample."""
    groups = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    listed, frequency = list(groups.values()), Counter(item.label for item in items)
    strata = defaultdict(list)
    for place in np.random.default_rng(seed).permutation(len(listed)):
        labels = sorted({item.label for item in listed[place]})
        rarest = min(labels, key=lambda label: (label > Label.P, frequency[label]))
        strata[rarest].append(listed[place])
    return {
        label: sorted(members, key=lambda group: (label_key(group[0].category or ""), len(group)))
        for label, members in strata.items()
    }


def _assign(groups: list[Group], split: str) -> None:
    for group in groups:
        for item in group:
            item.split = split


def _certified_labels(config: PackConfig) -> list[Label]:
    """Nearly every mask has not-P pixels, so only images with foreground can be too few."""
    return [Label.P] if config.task == "segment" else [Label.NOT_P, Label.P]


def _calibration_fraction(strata: dict[Label, list[Group]], config: PackConfig) -> float:
    """Thrice the least that certifies, within 5-10%; up to 25% if only that reaches the least."""
    if config.calibration_fraction is not None:
        return config.calibration_fraction
    groups = list(itertools.chain(*strata.values()))
    rarest = min(
        sum(any(item.label == label for item in group) for group in groups)
        for label in _certified_labels(config)
    )
    least = cases_needed(config.epsilon, config.delta) / max(rarest, 1)
    return least if 0.1 < least <= 0.25 else min(max(3 * least, 0.05), 0.1)


def _check_sizes(items: list[Item], config: PackConfig, findings: Findings) -> None:
    cases = Counter(key[:2] for key in {(item.split, item.label, item.group) for item in items})
    needed = cases_needed(config.epsilon, config.delta)
    for label in _certified_labels(config):
        name = LABEL_NAMES[label]
        if not cases["train", label]:
            raise UserError(f"No {name} case is left to train on. Check positive=, group= and the splits.")
        found = cases["calibration", label] + cases["train", label]  # train pools them, in folds
        if found < needed:
            findings.warn(
                f"Too small for the band: train and calibration have {found} independent {name} cases, and "
                f"{config.epsilon:.1%} errors take {needed}. Add data, or train with a larger band.epsilon."
            )
        for split in ("val", "test"):
            if cases[split, label] < 10 and (split == "val" or config.test_fraction):
                findings.warn(
                    f"{split} has only {cases[split, label]} independent {name} cases, so its figures will "
                    "be noisy."
                )


def _check_questions(items: list[Item], config: PackConfig, findings: Findings) -> None:
    def units(at: int, *splits: str) -> int:
        found = Counter(
            label for label, _ in {(item.labels[at], item.group) for item in items if item.split in splits}
        )
        return min(found[label] for label in _certified_labels(config))

    needed, questions = cases_needed(config.epsilon, config.delta), list(enumerate(config.questions))
    if not any(units(at, "train") for at, _ in questions):
        raise UserError("No question has both P and not-P cases to train on. Check questions= and positive=.")
    if rare := [name for at, name in questions if units(at, "train", "calibration") < needed]:
        findings.warn(
            f"Too rare for the band: {short_list(rare, 20)}. {config.epsilon:.1%} errors take {needed} "
            "independent cases of each class. That holds back no other question."
        )
