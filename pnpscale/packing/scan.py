"""Every image decoded once, on all cores, into a temporary file."""

import hashlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import numpy as np
from PIL import Image
from rich.console import Console
from rich.progress import track

from pnpscale.decode import masks
from pnpscale.decode.files import SourceFile
from pnpscale.decode.images import decode, gray_or_rgb, squash
from pnpscale.decode.masks import MaskEncoding
from pnpscale.decode.pixels import Scale, turned
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.mask_plan import MaskSummary, summarise
from pnpscale.packing.scale_plan import Brightness
from pnpscale.system.cores import usable_cores
from pnpscale.system.errors import UserError
from pnpscale.system.storage import is_local

THUMBNAIL = 48
_CHUNK = 32
_WORTH_PROCESSES = 8 * 2**20  # bytes of files; starting the processes takes about half a second

Mapper = Callable[[Callable[[Item], Any], Sequence[Item], str], Iterator[Any]]


@dataclass(frozen=True)
class Facts:
    shape: tuple[int, ...]  # of the upright original
    orientation: int
    coloured: bool
    digest: bytes  # of the original's pixels
    patient: str  # as a DICOM file names them
    brightness: Brightness | None  # if it needs the set's scale
    masks: list[MaskSummary]


@dataclass
class Spool:
    """Arrays by item, kept on disk, so that memory does not grow with the pixels."""

    file: IO[bytes]
    places: dict[Item, tuple[int, tuple[int, ...]]] = field(default_factory=dict)

    def __setitem__(self, item: Item, pixels: np.ndarray) -> None:
        self.places[item] = self.file.seek(0, os.SEEK_END), pixels.shape
        self.file.write(pixels.tobytes())

    def __getitem__(self, item: Item) -> np.ndarray:
        offset, shape = self.places[item]
        pixels = np.empty(shape, np.uint8)
        self.file.seek(offset)
        self.file.readinto(pixels)  # type: ignore[attr-defined]
        return pixels


@dataclass(frozen=True)
class Scan:
    pixels: Spool  # at the packed size, gray or RGB as the file is
    thumbnails: Spool
    masks: Spool
    truths: Spool
    facts: dict[Item, Facts] = field(default_factory=dict)


def scan_images(items: list[Item], shape: list[int], mapper: Mapper, scan: Scan, findings: Findings) -> None:
    """Fill `scan` for the readable items. The others become problems."""
    for item, result in zip(items, mapper(partial(_scan, shape), items, "Reading images"), strict=True):
        if isinstance(result, str):
            findings.problems.append((item.name, result))
        else:
            scan.facts[item], scan.pixels[item], scan.thumbnails[item] = result


def content_of(item: Item) -> bytes | np.ndarray:
    assert item.image is not None
    return item.image.read() if isinstance(item.image, SourceFile) else item.image


def load_scaled(scale: Scale | None, shape: list[int], item: Item) -> np.ndarray:
    return squash(gray_or_rgb(decode(content_of(item)).rendered(scale)), shape)


def load_mask(encodings: list[MaskEncoding], shape: list[int], item: Item) -> tuple[np.ndarray, np.ndarray]:
    """At the packed shape, and the bytes of the compressed whole. Several questions make a first axis."""
    each = [turned(own.load(file.read() for file in item.masks), item.mask_orientation) for own in encodings]
    asked = slice(None) if len(each) > 1 else 0
    packed = np.stack([masks.resized(labels, shape) for labels in each])
    return packed[asked], np.frombuffer(masks.compressed(np.stack(each)[asked]), np.uint8)


@contextmanager
def parallel(items: list[Item], workers: int | None, chunk: int = _CHUNK) -> Iterator[Mapper]:
    """A `map` over items that keeps their order, shows progress, and runs only a little ahead."""
    workers = workers or usable_cores()
    sizes = (item.image.size for item in items if item.image is not None)
    pool: ProcessPoolExecutor | ThreadPoolExecutor = ThreadPoolExecutor(workers)
    if workers != 1 and (len(items) > 1000 or sum(sizes) > _WORTH_PROCESSES):
        # Not forked: s3fs hangs after a fork.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _serve_parent)

    def results(function: Callable[[Item], Any], items: Sequence[Item]) -> Iterator[Any]:
        pending: deque[Future[list[Any]]] = deque()
        step = max(1, min(chunk, len(items) // (4 * workers)))
        for start in range(0, len(items), step):
            pending.append(pool.submit(_map_chunk, function, items[start : start + step]))
            if len(pending) > (4 * workers if chunk > 1 else workers):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    def mapper(function: Callable[[Item], Any], items: Sequence[Item], title: str) -> Iterator[Any]:
        console = Console(stderr=True)
        quiet = not console.is_terminal
        yield from track(
            results(function, items), title, len(items), console=console, transient=True, disable=quiet
        )

    try:
        yield mapper
    finally:
        pool.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _map_chunk(function: Callable[[Item], Any], items: Sequence[Item]) -> list[Any]:
    if isinstance(items[0].image, SourceFile) and not is_local(items[0].image.path):
        with ThreadPoolExecutor(8) as threads:  # hides the store's latency
            return list(threads.map(function, items))
    return [function(item) for item in items]


def _scan(shape: list[int], item: Item) -> tuple[Facts, np.ndarray, np.ndarray] | str:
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
    thumbnail = np.asarray(gray.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR))
    own = (image.height, image.width), picture.orientation, coloured, digest.digest(), picture.patient
    return Facts(*own, brightness, summaries), pixels, thumbnail
