"""Which cases come from one patient."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from pnpscale.decode.cells import is_missing, kind_of
from pnpscale.decode.files import fold, without_suffix
from pnpscale.packing.items import Findings, Item, split_named
from pnpscale.system.errors import UserError

_NAMED_ID = re.compile(r"(?<![a-z])(?:patient|person|subject|participant|subj?|case|pat|pid|pt)[ _-]?\d+")
_NUMBERED_WORD = re.compile(r"\d[^\W_]*(?=[\W_]+[^\W_])")  # with a digit, and not the name's last word


PATIENT_COLUMN = re.compile(
    r"(patient|subject|person|participant|case|lesion)_?(id|no|number)|patient|subject"
)
ID_COLUMN = re.compile(
    r"(.*_)?(id|uuid|guid|mrn|accession)|key|index|idx|unnamed.*|_?index_level_\d_?|row(_?n\w*)?"
)
_CODE = re.compile(r"[A-Za-z]+[ _-]?\d{4,}|[\da-f-]{16,}")
_NUMBER_OR_CODE = re.compile(r"\d{3,}|[A-Za-z]+[ _-]?\d+")
_LAST_WORD = re.compile(r"[\W_]+")
LEAST_IDS, LEAST_FOLDERS, COMPARED_ROWS = 20, 12, 20_000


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


def guess_patients(items: list[Item], tagged: list[str], findings: Findings) -> None:
    """By DICOM's `tagged` ids, or else by what paths plainly repeat."""
    paths = [fold(without_suffix(item.name)) for item in items if not item.rows]
    if len(paths) < len(items):  # a row's name is only its place in the table
        paths = [fold(without_suffix(getattr(item.image, "name", ""))) for item in items]
    # What a large share of the images have is a class, a site, a year or a word for nobody.
    most, uses = max(len(items) // 10, 4), Counter(tagged)
    guesses: dict[str, Callable[[], list[str | None]]] = {
        "DICOM's PatientID": lambda: [
            each if each and uses[each] <= max(most, len(items) // 3) else None for each in tagged
        ],
        "Names": lambda: _in_names(paths, most),
        "Folders": lambda: _in_folders(items, paths, most),
    }
    for source, guess in guesses.items() if items else ():
        counts = Counter(filter(None, ids := guess()))
        if counts.total() >= len(items) / 2 and len(counts) < counts.total():
            example, images = counts.most_common(1)[0]
            findings.note(
                f"{source}: a patient id seems to repeat ({images} images have '{example}'), so each of "
                f"{len(counts)} ids stays in one split. Set group= to say otherwise, or group=none."
            )
            apart = source != "DICOM's PatientID" and _numbered_afresh(items, ids, paths, findings)
            for item, found in zip(items, ids, strict=True):
                item.patient = found and (f"{item.split or 'train'}/{found}" if apart else found)
            return


def _in_names(paths: list[str], most: int) -> list[str | None]:
    """`patient12/…`, or `0115` in `IM-0115-1` and `IM-0115-2`."""
    stems = [path.rpartition("/")[2] for path in paths]
    prefixes = [[stem[: word.end()] for word in _NUMBERED_WORD.finditer(stem)] for stem in stems]
    uses = Counter(prefix for found in prefixes for prefix in found)
    # An id tells prefixes apart by its own word, where a year only follows what stands before it.
    shared = Counter(
        (depth, _LAST_WORD.split(prefix)[-1])
        for depth, prefix in {each for found in prefixes for each in enumerate(found)}
    )
    named = [match and match[0] for match in map(_NAMED_ID.search, paths)]
    named = named if len(set(named)) >= 4 else [None] * len(paths)
    ids = [
        name
        or next(
            (
                each
                for depth, each in enumerate(found)
                if uses[each] <= most and shared[depth, _LAST_WORD.split(each)[-1]] < 4
            ),
            None,
        )
        or next((each for each in found if uses[each] <= most), None)
        for name, found in zip(named, prefixes, strict=True)
    ]
    return [found or (stem if stem in uses else None) for found, stem in zip(ids, stems, strict=True)]


def _in_folders(items: list[Item], paths: list[str], most: int) -> list[str | None]:
    """The outermost folder that is small, and no class."""
    folders = [
        [name for name in path.split("/")[:-1] if name != fold(item.category or "")]
        for item, path in zip(items, paths, strict=True)
    ]
    uses = Counter(name for own in folders for name in set(own))
    ids = [
        next((name for name in own if uses[name] <= most and not split_named(name)), None) for own in folders
    ]
    return ids if len(set(ids)) >= LEAST_FOLDERS else []


def _numbered_afresh(items: list[Item], ids: list[str | None], paths: list[str], findings: Findings) -> bool:
    """Whether an id in several of the given splits means different people. Otherwise it is a leak."""

    def shared(keys: Sequence[str | None]) -> set[str]:
        pairs = {(key, item.split or "train") for key, item in zip(keys, items, strict=True) if key}
        return {key for key, splits in Counter(key for key, _ in pairs).items() if splits > 1}

    if not (found := shared(ids)):
        return False
    numbers = sorted({int(match[1]) for each in found if (match := re.search(r"(\d+)\D*$", each))})
    if (
        len(numbers) >= 4
        and numbers[-1] <= len(numbers)
        and set(ids) - found
        <= {each for each, item in zip(ids, items, strict=True) if item.split in (None, "train")}
    ):
        findings.doubt(
            f"Each given split numbers its patients from the start, so {len(found)} shared ids were kept.",
            "If they are the same patients, set group= and their training images will be left out.",
        )
        return True
    # Among so many true repeats, some would also agree in the words between the id and the running number.
    longer = [
        match and match[1]
        for path in paths
        for match in [re.search(r"([^/]*\d[\W_]+[a-z]+)[\W_]+\d[\d_]*$", path)]
    ]
    return len(found) >= 100 and sum(map(bool, longer)) > len(items) / 2 and not shared(longer)


def patient_columns(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Those whose values repeat like ids, with the one of the fewest values first."""
    found = {}
    top = cache(lambda: {name: cells[:COMPARED_ROWS] for name, cells in columns.items()})
    for name, cells in columns.items():
        counts = Counter(cell for cell in cells if not is_missing(cell))
        if PATIENT_COLUMN.fullmatch(name):
            if counts and kind_of(cells[:1000]) != "text":  # not an e-mail's subject
                found[name] = ("lesion" in name or "case" in name, 0)
        elif (
            LEAST_IDS <= len(counts) <= 0.9 * counts.total()
            and max(counts.values()) <= max(counts.total() / 20, 10)
            and _looks_like_ids(name, counts, top)
        ):
            found[name] = (True, len(counts))
    return sorted(found, key=found.__getitem__)


def _looks_like_ids(name: str, counts: Counter[str], top: Callable[[], Mapping[str, Sequence[str]]]) -> bool:
    if ID_COLUMN.fullmatch(name) or np.mean([bool(_CODE.fullmatch(cell)) for cell in counts]) > 0.9:
        return True
    if "name" not in name and not all(_NUMBER_OR_CODE.fullmatch(cell) for cell in counts):
        return False
    # An amount may repeat too, but only an id settles what another column holds, such as sex.
    columns = top()
    rows = sorted(range(len(columns[name])), key=columns[name].__getitem__)
    pairs = [(a, b) for a, b in itertools.pairwise(rows) if columns[name][a] == columns[name][b] != ""]
    for other, cells in columns.items() if len(pairs) >= LEAST_IDS else ():
        by_chance = sum((count / len(rows)) ** 2 for count in Counter(cells).values())
        if other != name and by_chance < 0.7 and np.mean([cells[a] == cells[b] for a, b in pairs]) > 0.98:
            return True
    return False
