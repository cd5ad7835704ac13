"""Which images come from one patient."""

import re
from collections import Counter

from pnpscale.decode.files import fold, without_suffix
from pnpscale.packing.items import Findings, Item
from pnpscale.system.errors import UserError

_NAMED_ID = re.compile(r"(?<![a-z])(?:patient|person|subject|participant|subj?|case|pat|pid|pt)[ _-]?\d+")
_NUMBERED_WORD = re.compile(r"\d[^\W_]*(?=[\W_]+[^\W_])")  # with a digit, and not the name's last word


def match_patients(items: list[Item], expression: str, findings: Findings) -> None:
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise UserError(
            f"group={expression} is neither a column nor a regular expression: {error}."
        ) from None
    matches = [pattern.search(item.name.rpartition("/")[2]) or pattern.search(item.name) for item in items]
    if not any(matches):
        raise UserError(f"group={expression} is no column, and matches no name such as {items[0].name}.")
    for item, match in zip(items, matches, strict=True):
        if match:
            item.patient = "/".join(filter(None, match.groups())) or match[0]
    if missed := [item.name for item in items if item.patient is None]:
        findings.doubt(
            f"group= does not match {len(missed)} names, so each counts as a patient of its own.",
            f"One is {missed[0]}.",
        )


def guess_patients(items: list[Item], findings: Findings) -> None:
    """Take ids that names plainly repeat: `patient12/…`, or `0115` in `IM-0115-1` and `IM-0115-2`."""
    paths = [fold(without_suffix(item.name)) for item in items]
    stems = [path.rpartition("/")[2] for path in paths]
    prefixes = [[stem[: word.end()] for word in _NUMBERED_WORD.finditer(stem)] for stem in stems]
    uses = Counter(prefix for found in prefixes for prefix in found)
    # A start that a large share of the names have is a class, a site or a year.
    most = max(len(items) // 10, 4)
    named = [match and match[0] for match in map(_NAMED_ID.search, paths)]
    if len(set(named)) < 4:
        named = [None] * len(items)
    ids = [
        name or next((prefix for prefix in found if uses[prefix] <= most), None)
        for name, found in zip(named, prefixes, strict=True)
    ]
    ids = [found or (stem if stem in uses else None) for found, stem in zip(ids, stems, strict=True)]
    counts = Counter(filter(None, ids))
    if counts.total() < len(items) / 2 or len(counts) == counts.total():
        return
    # A guess does not overrule given splits, which often number their patients afresh.
    for item, found in zip(items, ids, strict=True):
        item.patient = found and f"{item.split or ''}/{found}"
    example, images = counts.most_common(1)[0]
    findings.note(
        f"Names seem to repeat a patient id ({images} have '{example}'), so each of {len(counts)} ids "
        "stays in one split. Set group= to say otherwise, or group=none."
    )
    if shared := len({item.patient for item in items} - {None}) - len(counts):
        findings.doubt(
            f"{shared} patient ids occur in more than one of the given splits, which were kept as they are.",
            "If they are the same patients, set group= and their training images will be left out.",
        )
