"""What a label can be, and how the names of classes are compared."""

import re
from collections.abc import Collection
from enum import IntEnum

from pnpscale.decode.files import fold


class Label(IntEnum):
    """The value of a sample's label, and of a mask's pixel."""

    NOT_P = 0
    P = 1
    AMBIGUOUS = 2
    IGNORE = 3  # an unlabelled image, or a pixel that does not count


LABEL_NAMES = {Label.NOT_P: "not-P", Label.P: "P", Label.AMBIGUOUS: "ambiguous", Label.IGNORE: "unlabelled"}
NAMED_LABELS = {name: label for label, name in LABEL_NAMES.items()}


def overall(labels: Collection[int]) -> Label:
    """One label for a case of several questions: P if any is."""
    return Label.P if Label.P in labels else Label(min(labels))


def label_key(text: str) -> str:
    """The form in which classes are compared: a spreadsheet may have turned 1 into 1.0 or 1,00."""
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", re.sub(r"(?<=\w)\.$", "", fold(text)))
