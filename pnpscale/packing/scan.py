"""Every image decoded once, into the spool."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np
from PIL import Image

from pnpscale.decode import masks
from pnpscale.decode.files import SourceFile
from pnpscale.decode.images import decode, gray_or_rgb, squash
from pnpscale.decode.labels import Label
from pnpscale.decode.masks import MaskEncoding
from pnpscale.decode.pixels import Scale, turned
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.mask_plan import MaskSummary, summarise
from pnpscale.packing.scale_plan import Brightness
from pnpscale.system.errors import UserError
from pnpscale.system.spool import DiskRows, Place, Spool
from pnpscale.system.storage import is_local
from pnpscale.system.workers import Workers

THUMBNAIL = 48
TASK_BYTES, MOST_AT_ONCE, LEAST_TASKS = 2**23, 1024, 16
WORTH_PROCESSES = 8 * 2**20  # bytes of files


@dataclass(frozen=True, slots=True)
class Facts:
    shape: tuple[int, ...]  # of the upright original
    orientation: int
    coloured: bool
    digest: bytes  # of the original's pixels
    patient: str  # as a DICOM file names them
    brightness: Brightness | None  # if it needs the set's scale
    masks: tuple[MaskSummary, ...]


Scanned = tuple[Facts, Place, bytes]  # with the pixels, which are gray or RGB as the file is, and a thumbnail


@dataclass
class Scan:
    workers: Workers
    thumbnails: DiskRows = field(default_factory=DiskRows)
    facts: dict[Item, Facts] = field(default_factory=dict)

    def add(self, item: Item, scanned: Scanned) -> None:
        (facts, (file, offset, shape), thumbnail), item.thumbnail = scanned, len(self.thumbnails)
        self.facts[item] = replace(facts, shape=_shared(facts.shape))
        item.pixels = Place(_shared(file), offset, _shared(shape))
        self.thumbnails.extend(np.frombuffer(thumbnail, np.uint8).reshape(1, THUMBNAIL, THUMBNAIL))

    def map[Result](
        self,
        function: Callable[[list[int], Spool, Item], Result],
        shape: list[int],
        items: list[Item],
        title: str,
    ) -> Iterator[tuple[Item, Result]]:
        """Over items whose files `function` reads, for that shape."""
        at_once = max(min(TASK_BYTES // math.prod(shape), MOST_AT_ONCE, len(items) // LEAST_TASKS), 1)
        remote = any(
            isinstance(item.image, SourceFile) and not is_local(item.image.path) for item in items[:1]
        )
        return zip(
            items, self.workers.map(partial(function, shape), items, title, at_once, remote), strict=True
        )


@lru_cache(maxsize=1024)
def _shared[Value](value: Value) -> Value:
    """One object for equal values, since a million cases have the same few."""
    return value


def is_worth_processes(items: list[Item]) -> bool:
    sizes = [item.image.size for item in items if item.image is not None]
    return len(sizes) > 1000 or sum(sizes) > WORTH_PROCESSES


def scan_images(items: list[Item], shape: list[int], scan: Scan, findings: Findings) -> None:
    """Fill `scan` for the readable items. The others become problems."""
    for item, result in scan.map(_scan, shape, items, "Reading images"):
        if isinstance(result, str):
            findings.problems.append((item.name, result))
        else:
            scan.add(item, result)


def content_of(item: Item) -> bytes | np.ndarray:
    assert item.image is not None
    return item.image.read() if isinstance(item.image, SourceFile) else item.image


def load_scaled(scale: Scale | None, shape: list[int], spool: Spool, item: Item) -> Place:
    return spool.write(squash(gray_or_rgb(decode(content_of(item)).rendered(scale)), shape))


def load_mask(
    encodings: list[MaskEncoding], shape: list[int], spool: Spool, item: Item
) -> tuple[Place, Place, list[float]]:
    """At the packed shape and whole, and each question's share of P. Several questions make a first axis."""
    contents = [file.read() for file in item.masks]
    each = [turned(own.load(contents), item.mask_orientation) for own in encodings]
    asked = slice(None) if len(each) > 1 else 0
    packed = np.stack([masks.resized(labels, shape) for labels in each])
    whole = np.frombuffer(masks.compressed(np.stack(each)[asked]), np.uint8)
    return spool.write(packed[asked]), spool.write(whole), (packed == Label.P).mean((1, 2)).tolist()


def _scan(shape: list[int], spool: Spool, item: Item) -> Scanned | str:
    """What `pack` keeps of an item, or the reason why it cannot be packed."""
    summaries = []
    for file in item.masks:
        try:
            summaries.append(summarise(file.read()))
        except UserError as error:
            return f"its mask {file.name} is unusable: {error}"
    try:
        picture = decode(content_of(item))
    except UserError as error:
        return str(error)
    brightness = Brightness(*picture.extent(), picture.window, picture.depth) if picture.needs_scale else None
    # Until the set's scale is known, the image's own range stands in.
    image = gray_or_rgb(
        picture.rendered(Scale(brightness.low, brightness.high) if brightness else Scale(0, 1))
    )
    pixels, gray = squash(image, shape), image.convert("L")
    red, green, blue = pixels[..., 0].astype(np.int16), pixels[..., pixels.shape[2] // 2], pixels[..., -1]
    # JPEG leaves faint colour in gray pictures.
    coloured = bool(((np.abs(red - green) > 12) | (np.abs(red - blue) > 12)).mean() > 0.002)
    digest = hashlib.sha256(repr((image.size, brightness and brightness.high)).encode())
    for band in image.getbands() if coloured else ():
        digest.update(image.getchannel(band).tobytes())
    digest.update(gray.tobytes())
    thumbnail = gray.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR).tobytes()
    own = (image.height, image.width), picture.orientation, coloured, digest.digest(), picture.patient
    return Facts(*own, brightness, tuple(summaries)), spool.write(pixels), thumbnail
