"""What `pack` knows about each case, and what it has to tell the user."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from pnpscale.decode.cells import Cells
from pnpscale.decode.files import SourceFile
from pnpscale.decode.labels import Label
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.spool import DiskList, Place

_SPLIT_SPELLINGS = {
    "train": "train|training",
    "val": "val|valid|validation|validate|dev",
    "calibration": "cal|calib|calibration",
    "test": "test|testing|holdout",
}
_SHOWN_PROBLEMS = 200


@dataclass(eq=False, slots=True)
class Item:
    name: str
    image: SourceFile | np.ndarray | None
    masks: Sequence[SourceFile] = ()
    mask_orientation: int = 1  # the EXIF turn that its masks still need
    category: str | None = None  # the user's class or grade
    patient: str | None = None
    split: str | None = None
    label: Label = Label.IGNORE
    labels: Sequence[int] = ()  # for each of questions=
    rows: Sequence[Cells] | DiskList[Cells] = ()  # of its table, if it has fields or text
    row_number: int = 0
    cells: int | None = None  # its place among the findings'
    record: tuple[int, int, int] | None = None  # its offset, size and CRC in a foreign shard
    duplicate_set: int = 0  # shared with its exact and near duplicates
    similar_set: int = 0  # shared with similar images
    group: int = 0  # shared by all of a patient's images and their duplicates
    thumbnail: int = 0  # its row among the scan's
    # In the spool: its pixels and its mask at the packed size, and the mask compressed at its file's size.
    pixels: Place | None = None
    mask: Place | None = None
    truth: Place | None = None

    @property
    def row(self) -> Cells | None:
        return self.rows[self.row_number] if self.rows else None


@dataclass
class Findings:
    noun: str = "images"  # or rows
    notes: list[str] = field(default_factory=list)  # what was decided for the user
    warnings: list[str] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)  # a file, and why it cannot be packed
    left_out: list[tuple[str, str]] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # the warnings that go with each model, without names
    classes: dict[str, int] = field(default_factory=dict)  # which classes were read as not-P and as P
    columns: list[str] = field(default_factory=list)  # that are kept, to divide the cases by
    cells: DiskList[Sequence[str]] = field(default_factory=DiskList)  # of each case, in those columns

    def note(self, text: str) -> None:
        self.notes.append(text)
        print(text, flush=True)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        print(f"warning: {text}", flush=True)

    def doubt(self, text: str, advice: str = "") -> None:
        """Only the advice may name a case."""
        self.doubts.append(text)
        self.warn(f"{text} {advice}".strip())

    def settle_problems(self, items: list[Item], skip: bool) -> list[Item]:
        """Stop with all the problems at once, or return the items that have none."""
        if not self.problems:
            return items
        bad, things = {name for name, _ in self.problems}, self.noun.replace("images", "files")
        if not skip or all(item.name in bad for item in items):
            lines = [f"  {name}: {reason}" for name, reason in sorted(self.problems)[:_SHOWN_PROBLEMS]]
            if len(self.problems) > len(lines):
                lines.append(f"  and {len(self.problems) - len(lines)} more")
            raise UserError(
                "\n".join([f"Nothing was packed, because of these {things}:", *lines])
                + "\nPut them right, or add skip_bad=true to leave them out and list them in left_out.csv."
            )
        self.warn(
            f"{things.capitalize()} with problems were left out; left_out.csv lists all "
            f"{len(bad)}: {short_list(bad)}."
        )
        self.left_out += sorted(self.problems)
        return [item for item in items if item.name not in bad]


@lru_cache(maxsize=4096)
def split_named(text: str) -> str | None:
    """The split that a folder, file or cell names, as in `Training`, `seg_test` or `train2017`."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", text).lower())
    words = [re.sub("(set|data|images)$", "", word) for word in words]
    found = [
        split
        for split, spellings in _SPLIT_SPELLINGS.items()
        if any(re.fullmatch(spellings, word) for word in words)
    ]
    return found[0] if len(found) == 1 else None


def shared_names(paths: Iterable[Sequence[str]]) -> set[str]:
    """Those that all of the paths have, such as the zip's own folder or `images`."""
    return set.intersection(*map(set, set(map(tuple, paths))))
