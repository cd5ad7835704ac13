"""What the values of masks mean, decided for the whole set."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pnpscale.config.pack import PackConfig
from pnpscale.decode.masks import COLOUR, MaskEncoding, brightness, colour_values, read_mask
from pnpscale.packing.items import Findings
from pnpscale.system.errors import UserError

_VOID = 255  # by PASCAL VOC's convention, among small class numbers


@dataclass(frozen=True)
class MaskSummary:
    shape: tuple[int, ...]
    values: frozenset[int]
    jpeg: bool
    brightest: int
    midtones: int
    flat_midtones: int  # those equal to their neighbours: regions have them, blurred edges do not


def summarise(content: bytes) -> MaskSummary:
    values, jpeg = read_mask(content)
    gray = brightness(values)
    inner = gray[:-1, :-1]
    midtones = (inner >= 16) & (inner < 240)
    flat = midtones & (inner == gray[1:, :-1]) & (inner == gray[:-1, 1:])
    distinct = frozenset(() if jpeg else np.unique(values).tolist())
    return MaskSummary(values.shape, distinct, jpeg, int(gray.max()), int(midtones.sum()), int(flat.sum()))


def decide_encoding(masks: Sequence[MaskSummary], config: PackConfig, findings: Findings) -> MaskEncoding:
    exact = [mask for mask in masks if not mask.jpeg]
    values = set().union(*(mask.values for mask in exact))
    positive, ambiguous, ignore = (
        [_parse(text) for text in texts] for texts in (config.positive, config.ambiguous, config.ignore)
    )
    blurred = (
        len(values) > 4
        and 240 <= max(mask.brightest for mask in exact) <= 255
        and sum(mask.flat_midtones for mask in exact) <= 0.1 * sum(mask.midtones for mask in exact)
        and any(mask.midtones for mask in exact)
    )
    lossy = [mask for mask in masks if mask.jpeg or blurred]
    threshold = max((mask.brightest for mask in lossy), default=0) // 2 or 1
    if lossy:
        if positive or ambiguous or ignore:
            raise UserError(
                "JPEG or blurred masks have no exact values for positive=, ambiguous= or ignore= to name. "
                "Leave those keys out, or export the masks as PNG with one value per class."
            )
        findings.note(f"Masks: {len(lossy)} are JPEG or blurred, so values from {threshold} up are P.")
    if exact and not blurred:
        found = _listed(values)
        if positive and not values & set(positive):
            raise UserError(f"No mask has the value {_listed(set(positive))}. They hold {found}.")
        if 0 not in values and not positive:
            raise UserError(
                f"The masks hold {found} and no 0 for background. Name P's values with positive=."
            )
        if not ignore and _VOID not in positive + ambiguous and _has_void(exact, values):
            ignore = [_VOID]
        for value in values - {*ambiguous, *ignore}:
            findings.classes[_listed({value})] = int(value in positive if positive else value != 0)
        meanings = ((ambiguous, "ambiguous"), (ignore, "ignored"), (positive, "P"))
        decided = [f"{word}: {_listed(set(chosen))}" for chosen, word in meanings if chosen]
        decided.append("not-P: the rest" if positive else "not-P: 0; P: the rest")
        findings.note(f"Masks hold {found}. Read as {'; '.join(decided)}.")
    return MaskEncoding(positive, ambiguous, ignore, blurred, threshold)


def _listed(values: set[int]) -> str:
    names = [str(value) if value < COLOUR else f"#{value - COLOUR:06x}" for value in sorted(values)]
    return ", ".join(names) if len(names) <= 8 else f"{len(names)} values from {names[0]} to {names[-1]}"


def _has_void(masks: Sequence[MaskSummary], values: set[int]) -> bool:
    """255 beside small class numbers in one mask. A mix of 0/1 files and 0/255 files is not that."""
    small = max(values - {_VOID}, default=0) < 64
    return small and any(_VOID in mask.values and mask.values - {0, _VOID} for mask in masks)


def _parse(text: str) -> int:
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return int(colour_values(np.array(list(bytes.fromhex(text[1:])))))
    if not re.fullmatch(r"-?\d+", text):
        raise UserError(
            f"With task=segment, '{text}' must be a mask's value or colour, such as 2 or #ff0000."
        )
    return int(text)
