"""Sets of exact and near duplicates, in n log n time.

Two images are near duplicates when their high-passed thumbnails correlate above 0.97. Random hyperplanes
cut the set into small leaves, several times over, and only images that share a leaf are compared.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
from scipy import fft, ndimage, sparse
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from pnpscale.decode.labels import label_key
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.scan import Scan
from pnpscale.render.text import short_list
from pnpscale.system.cores import usable_cores
from pnpscale.system.spool import DiskRows

# Later steps take apart a crowd: images that all look alike, such as one template with small marks.
_DUPLICATE, _SIMILAR = (0.97, 0.99, 0.999), (0.8, 0.9)
_SKETCH_SIDE, _SKETCH_SLACK = 16, 0.04
_LEAF, _TREES = 512, 12
_TURNED, _RINGS, _ANGLES, _HARMONICS, _NEIGHBOURS = (0.95, 0.99), 8, 128, 20, 4
_AT_ONCE = 1024
Rows = np.ndarray | DiskRows
Pictures = Callable[[np.ndarray], np.ndarray]  # by their places in a leaf
# A correlation, a leaf's pictures and its sketches' products, to pairs of places in the leaf.
Edges = Callable[[float, Pictures, np.ndarray], np.ndarray]


def mark_duplicates(items: list[Item], scan: Scan) -> None:
    rows, digests = np.array([item.thumbnail for item in items]), [scan.facts[item].digest for item in items]
    for item, duplicates, similar in zip(
        items, *find_duplicates(scan.thumbnails, rows, digests), strict=True
    ):
        item.duplicate_set, item.similar_set = int(duplicates), int(similar)


def report_duplicates(items: list[Item], findings: Findings) -> None:
    if sets := duplicate_sets(items):
        findings.note(f"{sum(map(len, sets))} {findings.noun} are duplicates, in {len(sets)} sets.")
    if conflicts := list(filter(has_conflict, sets)):
        examples = short_list((" = ".join(item.name for item in members[:3]) for members in conflicts), 3)
        findings.doubt(f"Labels conflict within {len(conflicts)} sets of duplicates.", f"See {examples}.")


def duplicate_sets(items: list[Item]) -> list[list[Item]]:
    sets, sizes = defaultdict(list), Counter(item.duplicate_set for item in items)
    for item in items:
        if sizes[item.duplicate_set] > 1:
            sets[item.duplicate_set].append(item)
    return list(sets.values())


def has_conflict(members: list[Item]) -> bool:
    return len({(item.label, label_key(item.category or ""), *item.labels) for item in members}) > 1


@threadpool_limits.wrap(1)  # leaves run side by side; BLAS threads would only spin on such small products
def find_duplicates(
    thumbnails: Rows, rows: np.ndarray, digests: Sequence[bytes]
) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers per row: one that it shares with its duplicates, and one with similar images.

    Similar images are other crops or the next slice, but in some sets mere look-alikes. That is enough to
    keep them in one split, which costs nothing, and not enough to leave one out.
    """
    _, distinct, copies = np.unique(numbered(digests), return_index=True, return_inverse=True)
    near, turning = (_Search(thumbnails, rows[distinct], sketch) for sketch in (_sketch, _turning_sketch))
    similar, crowded = near.uncrowded_sets(_SIMILAR, _near_edges, _TREES)
    # Where most images look alike, as fundus photographs do, different patients can pass the first step.
    duplicates, _ = near.uncrowded_sets(_DUPLICATE[crowded > 0.5 :], _near_edges, _TREES)
    turned, _ = turning.uncrowded_sets(_TURNED[crowded > 0.5 :], _turned_edges, _TREES // 3)
    return joined([duplicates, turned])[copies], similar[copies]


def joined(numberings: Sequence[np.ndarray]) -> np.ndarray:
    """A number per place, shared with all that any of the numberings connects it to."""
    count = len(numberings[0])
    return linked(
        count, np.tile(np.arange(count), len(numberings)), np.concatenate(list(map(leaders, numberings)))
    )


class _Search:
    """Among some `rows` of the thumbnails. Those and their sketches stay on disk."""

    def __init__(
        self, thumbnails: Rows, rows: np.ndarray, sketch: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._thumbnails, self._rows, self._sketches = thumbnails, rows, DiskRows()
        for part in _in_parts(rows):
            self._sketches.extend(sketch(thumbnails[part]))

    def uncrowded_sets(
        self, correlations: Sequence[float], edges: Edges, trees: int
    ) -> tuple[np.ndarray, float]:
        """A number per image, and the share of the images that were in a crowd at the first step."""
        count = len(self._rows)
        sets, open_images, shares = np.arange(count), np.arange(count), []
        for correlation in correlations:
            found = self._near_sets(open_images, partial(edges, correlation), trees)
            crowded = np.bincount(found)[found] > max(12, count // 10)
            sets[open_images[~crowded]] = sets.max() + 1 + found[~crowded]
            open_images = open_images[crowded]
            shares.append(len(open_images) / count)
            if not len(open_images):
                break
        return numbered(sets.tolist()), shares[0]

    def _near_sets(self, images: np.ndarray, edges: Callable[..., np.ndarray], trees: int) -> np.ndarray:
        sets = np.arange(len(images))

        def in_leaf(leaf: np.ndarray) -> np.ndarray:
            sketches, rows = self._sketches[images[leaf]], self._rows[images[leaf]]
            products = (sketches @ sketches.T) * (sets[leaf, None] != sets[leaf])
            return sets[leaf[edges(lambda places: self._thumbnails[rows[places]], products)]]

        with ThreadPoolExecutor(usable_cores()) as threads:
            for leaves in self._trees(images, trees if len(images) > _LEAF else 1):
                found = list(threads.map(in_leaf, leaves))
                sets = linked(len(images), *np.concatenate(found, axis=1))[sets]
        return sets

    def _trees(self, images: np.ndarray, count: int) -> Iterator[list[np.ndarray]]:
        depth = max(0, int(np.ceil(np.log2(len(images) / _LEAF))))
        random, width = np.random.default_rng(0), self._sketches[images[:1]].shape[1]
        for _ in range(count):
            planes, leaves = random.standard_normal((width, depth), np.float32), [np.arange(len(images))]
            heights = np.concatenate([self._sketches[part] @ planes for part in _in_parts(images)])
            for level in range(depth):
                ordered = (leaf[np.argsort(heights[leaf, level], kind="stable")] for leaf in leaves)
                leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
            yield leaves


def _in_parts(numbers: np.ndarray) -> list[np.ndarray]:
    return np.split(numbers, range(_AT_ONCE, len(numbers), _AT_ONCE))


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """0, 1, 2… in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def leaders(numbers: np.ndarray) -> np.ndarray:
    """For each place, the first one with the same number. The numbers count from 0 without gaps."""
    return np.unique(numbers, return_index=True)[1][numbers]


def linked(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number per node, which it shares with all that the edges connect it to."""
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _near_edges(correlation: float, pictures: Pictures, products: np.ndarray) -> np.ndarray:
    if not len(suspects := np.flatnonzero((products > correlation - _SKETCH_SLACK).any(1))):
        return np.empty((2, 0), np.int64)
    details = _unit(_high_pass(pictures(suspects)))
    # An edge per image, to the first of its set: a crowd would have one per pair.
    local = linked(len(suspects), *np.nonzero(details @ details.T > correlation))
    return np.stack([suspects, suspects[leaders(local)]])


def _turned_edges(correlation: float, pictures: Pictures, products: np.ndarray) -> np.ndarray:
    """Each image against its likeliest few, at every angle and mirrored."""
    if not len(suspects := np.flatnonzero(products.max(1) > 0.8)):
        return np.empty((2, 0), np.int64)
    nearest = np.argsort(-products[np.ix_(suspects, suspects)], axis=1)[:, :_NEIGHBOURS]
    spectra = _ring_spectra(pictures(suspects))
    both = [np.einsum("irh,inrh->inh", own, spectra[nearest]) for own in (spectra, spectra.conj())]
    best = fft.irfft(np.pad(both, [(0, 0)] * 3 + [(1, 0)]), 2 * _ANGLES).max((0, 3)) * _ANGLES
    first, which = np.nonzero(best > correlation)
    return suspects[np.stack([first, nearest[first, which]])]


def _ring_spectra(pictures: np.ndarray) -> np.ndarray:
    """Images × rings × harmonics, of length 1. A turn changes only their phases, and a mirror their signs."""
    details = _high_pass(pictures).reshape(len(pictures), -1)
    return _unit((details @ _ring_basis(len(pictures[0]))).view(np.complex64)).reshape(-1, _RINGS, _HARMONICS)


@cache
def _ring_basis(side: int) -> np.ndarray:
    y, x = np.mgrid[:side, :side].reshape(2, -1, 1, 1) - (side - 1) / 2
    ring = np.hypot(x, y) / (side / 2) * (_RINGS + 2) - 1.5 - np.arange(_RINGS)[:, None]
    waves = (
        np.exp(-2 * ring**2 + 1j * np.arctan2(y, x) * np.arange(1, _HARMONICS + 1)) / np.hypot(x, y) ** 0.5
    )
    return waves.reshape(side**2, -1).astype(np.complex64).view(np.float32)


def _turning_sketch(pictures: np.ndarray) -> np.ndarray:
    """Without the fall of strength with the harmonic, which all images share."""
    sizes = 100 * np.abs(_ring_spectra(pictures))
    return _unit(sizes - sizes.mean(1, keepdims=True))


def _high_pass(pictures: np.ndarray) -> np.ndarray:
    """Without the broad shading, which all chest X-rays or all fundus photographs share."""
    pixels = pictures.astype(np.float32)
    blur = ndimage.gaussian_filter1d(np.eye(pixels.shape[1], dtype=np.float32), 2, axis=0)
    return pixels - blur @ pixels @ blur.T


def _sketch(pictures: np.ndarray) -> np.ndarray:
    details = _high_pass(pictures)
    basis = fft.dct(np.eye(details.shape[1], dtype=np.float32), norm="ortho", axis=0)[:_SKETCH_SIDE]
    return _unit(basis @ details @ basis.T)


def _unit(arrays: np.ndarray) -> np.ndarray:
    """Rows of length 1. A blank image stays near 0, and so matches nothing."""
    rows = arrays.reshape(len(arrays), -1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
