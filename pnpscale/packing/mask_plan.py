"""What the values of masks mean, decided for the whole set."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pnpscale.config.pack import PackConfig
from pnpscale.decode.masks import (
    COLOUR,
    MaskEncoding,
    colour_values,
    is_soft,
    read_mask,
    value_counts,
)
from pnpscale.packing.items import Findings
from pnpscale.system.errors import UserError

_VOID = 255  # by PASCAL VOC's convention, among small class numbers


@dataclass(frozen=True)
class MaskSummary:
    shape: tuple[int, ...]
    counts: dict[int, int]  # of each value's pixels, unless it is soft
    jpeg: bool
    soft: bool
    orientation: int


def summarise(content: bytes) -> MaskSummary:
    values, jpeg, orientation = read_mask(content)
    counts = Counter[int]() if jpeg else value_counts(values)
    soft = jpeg or is_soft(values, counts)
    return MaskSummary(values.shape, Counter() if soft else counts, jpeg, soft, orientation)


def decide_encodings(
    masks: Sequence[MaskSummary], config: PackConfig, findings: Findings
) -> list[MaskEncoding]:
    """One for each question."""
    if config.questions and config.positive:
        raise UserError("With task=segment, questions= names the masks' values, in place of positive=.")
    asked = [replace(config, positive=[name]) for name in config.questions] or [config]
    return [decide_encoding(masks, own, findings) for own in asked]


def decide_encoding(masks: Sequence[MaskSummary], config: PackConfig, findings: Findings) -> MaskEncoding:
    exact, soft = [mask for mask in masks if not mask.soft], [mask for mask in masks if mask.soft]
    values = set().union(*(mask.counts for mask in exact))
    positive, ambiguous, ignore = (
        [_parse(text) for text in texts] for texts in (config.positive, config.ambiguous, config.ignore)
    )
    if soft and (positive or ambiguous or ignore) and positive != [_VOID]:
        if any(mask.jpeg for mask in soft) or len(soft) > len(masks) / 10:
            raise UserError(
                "JPEG or blurred masks have no exact values for positive=, ambiguous= or ignore= to name. "
                "Leave those keys out, or export the masks as PNG with one value per class."
            )
        soft = []
    if soft:
        findings.note(
            f"Masks: {len(soft)} are JPEG or blurred, so P is what is over half as bright as their peak."
        )
    if exact:
        found = _listed(values)
        if positive and not soft and not values & set(positive):
            raise UserError(f"No mask has the value {_listed(set(positive))}. They hold {found}.")
        if (
            not (positive or soft)
            and np.mean([0 not in mask.counts and len(mask.counts) > 1 for mask in exact]) > 0.5
        ):
            raise UserError(
                f"The masks hold {found} and no 0 for background. Name P's values with positive=."
            )
        if not ignore and _VOID not in positive + ambiguous and _has_void(exact):
            ignore = [_VOID]
        for value in values - {*ambiguous, *ignore}:
            findings.classes[_listed({value})] = int(value in positive if positive else value != 0)
        meanings = ((ambiguous, "ambiguous"), (ignore, "ignored"), (positive, "P"))
        decided = [f"{word}: {_listed(set(chosen))}" for chosen, word in meanings if chosen]
        decided.append("not-P: the rest" if positive else "not-P: 0; P: the rest")
        findings.note(f"Masks hold {found}. Read as {'; '.join(decided)}.")
        _check_none_emptied(exact, positive, {0, *ambiguous, *ignore})
    return MaskEncoding(positive, ambiguous, ignore, bool(soft))


def _check_none_emptied(masks: Sequence[MaskSummary], positive: list[int], others: set[int]) -> None:
    """Files of 0 and 1 mean the same as files of 0 and 255."""
    kinds = {frozenset(mask.counts.keys() - others) for mask in masks} - {frozenset()}
    if kinds == {frozenset([1]), frozenset([_VOID])} and len({1, _VOID} & set(positive)) == 1:
        raise UserError("Some masks hold 0 and 1, and others 0 and 255. Leave out positive=, or name both.")


def _has_void(masks: Sequence[MaskSummary]) -> bool:
    """255 beside regions of small class numbers, in most masks that have it. Stray pixels do not count."""

    def has_classes(counts: dict[int, int]) -> bool:
        others = {value: count for value, count in counts.items() if value not in (0, _VOID)}
        return max(others, default=64) < 64 and sum(others.values()) > counts[_VOID] / 10

    with_void = [has_classes(mask.counts) for mask in masks if _VOID in mask.counts]
    if 0.2 < (supported := np.mean(with_void or [False])) < 0.8:
        raise UserError(
            f"255 lies beside small class numbers in {supported:.0%} of the masks that have it, "
            "and alone in the others. Say whether it counts, with ignore=255 or by listing it in positive=."
        )
    return bool(supported >= 0.8)


def decide_turning(pairs: Sequence[tuple[str, tuple[int, ...], int, MaskSummary]], given: str | None) -> bool:
    """Whether masks without EXIF follow the stored pixels. Each has its image's name, shape and turn."""
    turned = [(name, shape, turn, mask) for name, shape, turn, mask in pairs if turn != 1 == mask.orientation]
    votes = {mask.shape != shape for _, shape, turn, mask in turned if turn >= 5 and shape[0] != shape[1]}
    if given or not turned or len(votes) == 1:
        return given == "stored" if given else votes == {True}
    raise UserError(
        f"{len(turned)} images, such as {turned[0][0]}, are turned by an EXIF tag that their masks lack. "
        "Say how the masks were drawn: masks_follow=shown as a viewer shows the images, "
        "or masks_follow=stored."
    )


def _listed(values: set[int]) -> str:
    names = [str(value) if value < COLOUR else f"#{value - COLOUR:06x}" for value in sorted(values)]
    return ", ".join(names) if len(names) <= 8 else f"{len(names)} values from {names[0]} to {names[-1]}"


def _parse(text: str) -> int:
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return int(colour_values(np.array(list(bytes.fromhex(text[1:])))))
    if not re.fullmatch(r"-?\d+", text):
        raise UserError(
            f"With task=segment, '{text}' must be a mask's value or colour, such as 2 or #ff0000."
        )
    return int(text)
