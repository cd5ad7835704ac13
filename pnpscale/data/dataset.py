"""The packed format: what `dataset.json` and the index files hold."""

import csv
import dataclasses
import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from upath import UPath

from pnpscale.data.row_encoding import RowEncoding
from pnpscale.decode.pixels import Scale
from pnpscale.decode.tables import column_key
from pnpscale.decode.volumes import VolumePlan
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.storage import Location, locate, read_manifest, write_manifest

FORMAT = 3
SPLITS = ("train", "val", "calibration", "test")
_ONLY_PACKED_MASKS = (
    "This pack has its masks only at the packed size, so the figures may not hold at the files' own. "
    "Pack it again."
)


# Where a member's content lies in its sample's record. An absent member has size 0.
MEMBER = np.dtype([("offset", "<u4"), ("size", "<u4")])
# All of a sample's bytes in its tar, headers included.
RECORD = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4")])
# One row per sample of a split, in shard order. Samples with the same `group` are not independent.
INDEX = np.dtype(
    [
        ("shard", "<u4"),
        ("record", RECORD),
        ("image", MEMBER),
        ("mask", MEMBER),
        ("label", "u1"),
        ("group", "<u4"),
    ]
)
ROW_INDEX = np.dtype([*INDEX.descr, ("row", MEMBER)])  # where samples have fields or text
MASK_INDEX = np.dtype([*INDEX.descr, ("truth", MEMBER)])  # where masks are also kept at their files' size

POINTS = 16
MOST_SUBGROUPS = 50  # of a column that is not one of numbers
# Volumes with masks each have their own shape. Patches are drawn around their `points`, which lie in P.
VOLUME_INDEX = np.dtype([*MASK_INDEX.descr, ("shape", "<u4", (3,)), ("points", "<u4", (POINTS, 3))])


def with_questions(layout: np.dtype, count: int) -> np.dtype:
    """With several, `labels` has one for each, and `label` is what `overall` makes of them."""
    return np.dtype([*layout.descr, ("labels", "u1", (count,))]) if count > 1 else layout


def labels_of(index: np.ndarray) -> np.ndarray:
    """Samples × questions."""
    return index["labels"] if "labels" in (index.dtype.names or ()) else index["label"][:, None]


@dataclass(frozen=True)
class Shard:
    name: str
    bytes: int


@dataclass(frozen=True)
class Split:
    shards: list[Shard]
    labels: list[int]  # how many samples have each `Label`

    @property
    def samples(self) -> int:
        return sum(self.labels)


@dataclass(frozen=True)
class Preprocessing:
    """All that is needed to turn a file into the model's input."""

    shape: list[int]  # of an image
    channels: int  # 0 without images
    mean: list[float]  # per channel, on the 0-1 scale, over the training split
    std: list[float]
    rows: RowEncoding | None = None
    encoder: dict[str, Any] | None = None  # in a model, the plan of its frozen network
    scale: Scale | None = None  # without one, each image of more than 8 bits goes by its own depth
    volume: VolumePlan | None = None  # if it has a spacing, `shape` holds nine in ten scans

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Preprocessing":
        rows = RowEncoding.from_json(saved["rows"]) if saved.get("rows") else None
        shape = saved["shape"] if "shape" in saved else [saved["size"]] * 2  # earlier formats have a side
        return cls(
            shape,
            saved["channels"],
            saved["mean"],
            saved["std"],
            rows,
            saved.get("encoder"),
            Scale(**saved["scale"]) if saved.get("scale") else None,
            VolumePlan(**saved["volume"]) if saved.get("volume") else None,
        )


@dataclass(frozen=True)
class Dataset:
    root: UPath
    task: str
    has_masks: bool
    positive: list[str]
    preprocessing: Preprocessing
    splits: dict[str, Split]  # every name in SPLITS; a split may be empty
    fingerprint: str  # changes whenever a sample, a label or a split does
    foreign: bool = False  # the shards are another program's: named in full, and decoded as they are read
    mask_encoding: dict[str, Any] | None = None  # how to read the masks in foreign shards
    folder: str = ""  # where the files are, below the root, while a pack is being replaced
    classes: dict[str, int] = dataclasses.field(default_factory=dict)  # each class's or mask value's `Label`
    audit: list[str] = dataclasses.field(default_factory=list)  # what casts doubt on any model of this data
    splitting: dict[str, Any] = dataclasses.field(default_factory=dict)  # the keys that decided the splits
    questions: list[str] = dataclasses.field(default_factory=list)  # if there are several

    @classmethod
    def open(cls, location: Location) -> "Dataset":
        root = locate(location)
        manifest = read_manifest(root / "dataset.json", "a data set written by pnpscale.pack", FORMAT)
        try:
            manifest["preprocessing"] = Preprocessing.from_json(manifest["preprocessing"])
            manifest["splits"] = {
                name: Split([Shard(**shard) for shard in split["shards"]], split["labels"])
                for name, split in manifest["splits"].items()
            }
            if "audit" not in manifest and manifest["has_masks"] and not manifest.get("foreign"):
                manifest["audit"] = [_ONLY_PACKED_MASKS]
            return cls(root, **manifest)
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{root / 'dataset.json'} is damaged. Restore it or pack again.") from None

    def commit(self) -> None:
        """Write `dataset.json`, which marks the folder as complete."""
        manifest = dataclasses.asdict(dataclasses.replace(self, root=None))  # type: ignore[arg-type]
        del manifest["root"]
        write_manifest(self.root / "dataset.json", FORMAT, manifest)

    def shard_paths(self, split: str) -> list[UPath]:
        names = (shard.name for shard in self.splits[split].shards)
        return [locate(name) if self.foreign else self.root / self.folder / name for name in names]

    def index(self, split: str) -> np.ndarray:
        index = self._array(f"{split}.index.npy")
        layouts = [ROW_INDEX] if self.preprocessing.rows else [INDEX, MASK_INDEX, VOLUME_INDEX]
        if index.dtype not in [with_questions(layout, len(self.questions)) for layout in layouts]:
            raise UserError(f"{self.root} has an index that is not in this release's layout. Pack again.")
        return index

    def numbers(self, split: str) -> np.ndarray:
        """Of its samples, counted through all splits."""
        first = sum(self.splits[name].samples for name in SPLITS[: SPLITS.index(split)])
        return first + np.arange(self.splits[split].samples)

    def source_keys(self, split: str) -> np.ndarray:
        """A digest of what each sample was packed from, or 0 where the pack has none."""
        if not self.splitting:
            return np.zeros(self.splits[split].samples, np.uint64)
        return self._array(f"{split}.keys.npy")

    def _array(self, name: str) -> np.ndarray:
        path = self.root / self.folder / name
        try:
            return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        except (FileNotFoundError, ValueError, EOFError):
            raise UserError(f"{path} is missing or damaged. Restore it or pack again.") from None

    def cells(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Some of the columns that came with the labels, for the samples of all splits."""
        path = self.root / self.folder / "subgroups.csv"
        with path.open(encoding="utf-8", newline="") if path.exists() else io.StringIO("key") as file:
            header = next(rows := csv.reader(file))
            if unknown := [name for name in names if column_key(name) not in header[1:]]:
                kept = short_list(header[1:], 40) or "none"
                raise UserError(
                    f"{self.root} has no column '{unknown[0]}'. It has: {kept}. "
                    f"pack keeps a table's numbers, and its columns of at most {MOST_SUBGROUPS} values."
                )
            places = [header.index(column_key(name), 1) for name in names]
            columns = zip(*([row[at].removeprefix("'") for at in places] for row in rows), strict=True)
        return dict(zip(names, map(list, columns), strict=True))

    def sources(self, split: str) -> list[str]:
        """What each sample of a split was packed from. Generated data has only their numbers."""
        path, count, names = self.root / self.folder / "samples.csv", self.splits[split].samples, []
        if path.exists():
            with path.open(encoding="utf-8", newline="") as file:
                names = [row["source"] for row in csv.DictReader(file) if row.get("split") == split]
        return names if len(names) == count else [f"{split} {number}" for number in range(count)]


def fingerprint_of(indexes: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, index in zip(SPLITS, indexes, strict=True):
        digest.update(name.encode() + index.tobytes())
    return digest.hexdigest()[:16]
