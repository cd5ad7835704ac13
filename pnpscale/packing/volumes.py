"""Volumes: facts about each, one plan for all, and a second reading that writes them."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import POINTS, Preprocessing
from pnpscale.data.writer import Sample
from pnpscale.decode.labels import Label, overall
from pnpscale.decode.masks import MaskEncoding, compressed, union, value_counts
from pnpscale.decode.volumes import Volume, VolumePlan, read_volume, resampled, sample_of
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.mask_plan import MaskSummary, decide_encodings
from pnpscale.packing.questions import settle
from pnpscale.packing.scan import THUMBNAIL, Facts, Scan, Scanned
from pnpscale.packing.shards import Spooled
from pnpscale.system.errors import UserError
from pnpscale.system.spool import Spool
from pnpscale.system.workers import Workers

PREVIEW, SAMPLE = 112, 2000
MOST_VOXELS = 64**3  # of a volume to classify
AIR = -500  # Hounsfield units that only a CT goes below
WORKER_VOXELS = 2**26  # of all the scans that are read at once


@dataclass(frozen=True)
class Look:
    """What the plan needs of one scan."""

    spacing: np.ndarray
    values: np.ndarray  # a sample of voxels × channels, from the foreground if there is any
    lows: np.ndarray  # by channel
    is_8_bit: bool
    mask: np.ndarray | None  # the values on the slice that is shown


class PackedVolumes:
    """It fills `scan` with a slice of each, for the audit."""

    def __init__(self, found: list[Item], config: PackConfig, scan: Scan, findings: Findings) -> None:
        if found[0].row is not None or config.channels:
            raise UserError("Volumes take neither a table's fields nor channels=.")
        findings.noun, looks, spool = "volumes", {}, Spool(scan.workers.folder)
        _spare_memory(scan.workers, max(getattr(item.image, "size", 0) for item in found))
        for item, result in zip(found, scan.workers.map(_look, found, "Reading volumes"), strict=True):
            if isinstance(result, str):
                findings.problems.append((item.name, result))
            else:
                scan.add(item, result[0])
                looks[item] = result[1]
        _spare_memory(scan.workers, max((math.prod(own.shape) for own in scan.facts.values()), default=0))
        channels = Counter(len(look.lows) for look in looks.values()).most_common(1)
        for item, look in looks.items():
            if len(look.lows) != channels[0][0]:
                findings.problems.append((item.name, f"it has {len(look.lows)} channels, unlike the others"))
        self.items = findings.settle_problems(found, config.skip_bad)
        self.preprocessing = _plan(
            [(scan.facts[item].shape, looks[item]) for item in self.items], config, findings
        )
        masks = [mask for item in self.items for mask in scan.facts[item].masks]
        encodings = decide_encodings(masks, config, findings) if masks else []
        for item in self.items if masks else ():
            values = np.array([value for mask in scan.facts[item].masks for value in mask.counts])
            item.labels = [int(Label.P in own.of_values(values)) for own in encodings]
            item.label = overall(item.labels)
            item.mask = spool.write(
                np.stack([own.of_values(np.asarray(looks[item].mask)) for own in encodings])
            )
        spool.save()
        if len(encodings) > 1:
            settle(self.items, config.questions, findings)

        self.source = StoredVolumes(0, False, self.preprocessing, encodings)


@dataclass(frozen=True)
class StoredVolumes(Spooled):
    """They are read again, now that there is a plan."""

    preprocessing: Preprocessing
    encodings: list[MaskEncoding]

    def size(self, item: Item) -> int:
        return math.prod(self.preprocessing.shape) * (2 * self.preprocessing.channels + len(self.encodings))

    def needed(self, item: Item) -> Item:
        return item

    def samples(self, spool: Spool, items: list[Item]) -> Iterator[Sample]:
        for item in items:
            voxels, mask, truth, places = _stored(self.preprocessing, self.encodings, item)
            yield Sample("", voxels, item.label, item.group, mask, None, truth, item.labels, places)


def _spare_memory(workers: Workers, size: int) -> None:
    """On one machine large scans go one at a time."""
    if size > WORKER_VOXELS / 2 and not workers.resumes:
        workers.count = 1


def _plan(scans: list[tuple[tuple[int, ...], Look]], config: PackConfig, findings: Findings) -> Preprocessing:
    shapes, spacings = np.array([shape for shape, _ in scans]), np.array([look.spacing for _, look in scans])
    size = None if config.size is None else np.ravel(config.size)
    if (size is not None and len(size) not in (1, 3)) or len(config.spacing) not in (0, 3):
        raise UserError(
            "For volumes, size= takes one side or [DEPTH,HEIGHT,WIDTH], and spacing= three values."
        )
    windows = _windows([look for _, look in scans], config.intensity)
    if config.task == "segment":
        usual = np.median(spacings if size is None else shapes * spacings / size, 0)
        plan = VolumePlan(config.spacing or [float(f"{step:.5g}") for step in usual], windows)
        each = [plan.shape_of(shape, look.spacing, []) for shape, look in scans]
        shape, grid = np.quantile(each, 0.9, 0), f"spacing={plan.spacing}"
    else:
        plan, usual = VolumePlan(None, windows), np.median(shapes, 0)
        shrunk = np.maximum(usual * min(MOST_VOXELS / usual.prod(), 1) ** (1 / 3), 8)
        shape = np.broadcast_to(shrunk if size is None else size, 3)
        grid = f"size={np.rint(shape).astype(int).tolist()}"
    scales = (
        f"a window from {own[0]:g} to {own[1]:g}" if own else "a scale for each scan" for own in windows
    )
    findings.note(
        f"Volumes are turned upright, and stored at {grid.replace(' ', '')} with {', '.join(scales)}."
    )
    zeros, ones = [0.0] * len(windows), [1.0] * len(windows)
    return Preprocessing(np.rint(shape).astype(int).tolist(), len(windows), zeros, ones, volume=plan)


def _windows(looks: list[Look], given: list[str]) -> list[list[float] | None]:
    """CT and 8-bit values mean the same in every scan. Others, such as MRI's, do not."""
    values = np.concatenate([look.values for look in looks])
    lows = np.median([look.lows for look in looks], 0)
    windows, words = list[list[float] | None](), iter(given)
    try:
        for word in words:
            windows.append(None if word == "each" else [float(word), float(next(words))])
    except (ValueError, StopIteration):
        windows = []
    if given and (
        len(windows) not in (1, len(lows))
        or any(own and not -math.inf < own[0] < own[1] < math.inf for own in windows)
    ):
        raise UserError("intensity takes each or BLACK,WHITE, for all channels or for one after the other.")
    for channel, low in enumerate(() if given else lows):
        black, white = np.quantile(values[:, channel], [0.005, 0.995]).round().tolist()
        # Or an even organ would leave no room for its surroundings.
        margin = max(100 - (white - black), 0) / 2
        in_8_bits = [0.0, 255.0] if all(look.is_8_bit for look in looks) else None
        windows.append([black - margin, white + margin] if low < AIR else in_8_bits)
    return windows * (len(lows) // len(windows))


def _read(item: Item) -> tuple[Volume, list[np.ndarray]]:
    assert item.image is not None
    volume, masks = read_volume(item.image), []
    for file in item.masks:
        try:
            mask = read_volume(file)
        except UserError as error:
            raise UserError(f"its mask {file.name} is unusable: {error}") from None
        if not volume.geometry.matches(mask.geometry) or mask.values.shape[3] > 1:
            raise UserError(f"its mask {file.name} differs from it in shape, spacing or position")
        values = mask.values[..., 0]
        masks.append(np.rint(np.nan_to_num(values)).astype(np.int32) if values.dtype.kind == "f" else values)
    return volume, masks


def _look(spool: Spool, item: Item) -> tuple[Scanned, Look] | str:
    try:
        volume, masks = _read(item)
    except UserError as error:
        return str(error)
    values, shape = volume.values, volume.values.shape[:3]
    by_slice = np.count_nonzero(masks[0], (1, 2)) if masks else np.zeros(1)
    shown = int(by_slice.argmax()) if by_slice.any() else shape[0] // 2
    anywhere = np.nan_to_num(np.stack([sample_of(own, SAMPLE) for own in np.moveaxis(values, 3, 0)], 1))
    sample = np.nan_to_num(values[masks[0] != 0]) if by_slice.any() else anywhere
    ends = np.quantile(anywhere[:, 0].astype(float), [0.005, 0.995])

    def gray(picture: np.ndarray, side: int) -> np.ndarray:
        pixels = np.nan_to_num(np.interp(picture[..., 0], ends + np.array([0, 1e-9]), (0, 255))).astype(
            np.uint8
        )
        return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR))

    # Copies are told by four views, since scans of one organ can look alike in any one.
    views = (
        values[shape[0] // 3],
        values[2 * shape[0] // 3],
        values[:, shape[1] // 2],
        values[:, :, shape[2] // 2],
    )
    thumbnail = np.block([[gray(view, THUMBNAIL // 2) for view in pair] for pair in (views[:2], views[2:])])
    digest = hashlib.sha256(repr(shape).encode())
    for part in values:
        digest.update(part.astype(np.float32).tobytes())
    summaries = [MaskSummary(shape, value_counts(mask), False, False, 1) for mask in masks]
    preview = resampled(masks[0][shown], [PREVIEW] * 2, smooth=False) if masks else None
    few = sample[np.linspace(0, len(sample) - 1, SAMPLE).astype(int)].astype(np.float32)
    look = Look(volume.geometry.spacing, few, anywhere.min(0), values.dtype == np.uint8, preview)
    facts = Facts(shape, 1, False, digest.digest(), volume.patient, None, tuple(summaries))
    return (facts, spool.write(gray(values[shown], PREVIEW)[..., None]), thumbnail.tobytes()), look


def _stored(
    own: Preprocessing, encodings: list[MaskEncoding], item: Item
) -> tuple[np.ndarray, np.ndarray | None, bytes | None, tuple[np.ndarray, ...]]:
    """The voxels, the mask on their grid and on the file's, and the index's shape and points."""
    assert own.volume
    volume, masks = _read(item)
    voxels = own.volume.voxels(volume, own.shape)
    if not masks:
        return voxels, None, None, ()
    truth = np.stack([union(map(encoding.of_values, masks)) for encoding in encodings])
    mask = np.stack([resampled(each, list(voxels.shape[:3]), smooth=False) for each in truth])
    random, found = np.random.default_rng(0), [np.flatnonzero(each == Label.P) for each in mask]
    found = [each for each in found if len(each)] or [np.zeros(1, int)]  # each question gets as many
    points = np.unravel_index([random.choice(found[at % len(found)]) for at in range(POINTS)], mask.shape[1:])
    asked = slice(None) if len(encodings) > 1 else 0
    return voxels, mask[asked], compressed(truth[asked]), (np.array(mask.shape[1:]), np.transpose(points))
