"""Sets of exact and near duplicates, in n log n time.

Two images are near duplicates when their high-passed thumbnails correlate above 0.97. Random hyperplanes
cut the set into small leaves, several times over, and only images that share a leaf are compared.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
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

# Later steps take apart a crowd: images that all look alike, such as one template with small marks.
_DUPLICATE, _SIMILAR = (0.97, 0.99, 0.999), (0.8, 0.9)
_SKETCH_SIDE, _SKETCH_SLACK = 16, 0.04
_LEAF, _TREES = 512, 12
_TURNED, _RINGS, _ANGLES, _HARMONICS, _NEIGHBOURS = (0.95, 0.99), 8, 128, 20, 4
# A correlation, a leaf's pictures and its sketches' products, to pairs of places in the leaf.
Edges = Callable[[float, Sequence[np.ndarray], np.ndarray], np.ndarray]


def mark_duplicates(items: list[Item], scan: Scan) -> None:
    thumbnails, digests = (
        [scan.thumbnails[item] for item in items],
        [scan.facts[item].digest for item in items],
    )
    for item, duplicates, similar in zip(items, *find_duplicates(thumbnails, digests), strict=True):
        item.duplicate_set, item.similar_set = int(duplicates), int(similar)


def report_duplicates(items: list[Item], findings: Findings) -> None:
    if sets := duplicate_sets(items):
        findings.note(f"{sum(map(len, sets))} {findings.noun} are duplicates, in {len(sets)} sets.")
    if conflicts := list(filter(has_conflict, sets)):
        examples = short_list((" = ".join(item.name for item in members[:3]) for members in conflicts), 3)
        findings.doubt(f"Labels conflict within {len(conflicts)} sets of duplicates.", f"See {examples}.")


def duplicate_sets(items: list[Item]) -> list[list[Item]]:
    sets = defaultdict(list)
    for item in items:
        sets[item.duplicate_set].append(item)
    return [members for members in sets.values() if len(members) > 1]


def has_conflict(members: list[Item]) -> bool:
    return len({(item.label, label_key(item.category or ""), *item.labels) for item in members}) > 1


@threadpool_limits.wrap(1)  # leaves run side by side; BLAS threads would only spin on such small products
def find_duplicates(
    thumbnails: Sequence[np.ndarray], digests: Sequence[bytes]
) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers per image: one that it shares with its duplicates, and one with similar images.

    Similar images are other crops or the next slice, but in some sets mere look-alikes. That is enough to
    keep them in one split, which costs nothing, and not enough to leave one out.
    """
    _, distinct, copies = np.unique(numbered(digests), return_index=True, return_inverse=True)
    pictures = [thumbnails[image] for image in distinct.tolist()]
    sketches = _in_parts(_sketch, pictures)
    similar, crowded = _uncrowded_sets(pictures, sketches, _SIMILAR, _near_edges, _TREES)
    # Where most images look alike, as fundus photographs do, different patients can pass the first step.
    duplicates, _ = _uncrowded_sets(
        pictures, sketches, _DUPLICATE[1:] if crowded > 0.5 else _DUPLICATE, _near_edges, _TREES
    )
    turned, _ = _uncrowded_sets(
        pictures, _in_parts(_turning_sketch, pictures), _TURNED[crowded > 0.5 :], _turned_edges, _TREES // 3
    )
    return joined([duplicates, turned])[copies], similar[copies]


def joined(numberings: Sequence[np.ndarray]) -> np.ndarray:
    """A number per place, shared with all that any of the numberings connects it to."""
    count = len(numberings[0])
    return linked(
        count, np.tile(np.arange(count), len(numberings)), np.concatenate(list(map(leaders, numberings)))
    )


def _uncrowded_sets(
    pictures: Sequence[np.ndarray],
    sketches: np.ndarray,
    correlations: Sequence[float],
    edges: Edges,
    trees: int,
) -> tuple[np.ndarray, float]:
    """A number per image, and the share of the images that were in a crowd at the first step."""
    sets, open_images, shares = np.arange(len(pictures)), np.arange(len(pictures)), []
    for correlation in correlations:
        found = _near_sets(
            [pictures[image] for image in open_images.tolist()],
            sketches[open_images],
            partial(edges, correlation),
            trees,
        )
        crowded = np.bincount(found)[found] > max(12, len(pictures) // 10)
        sets[open_images[~crowded]] = sets.max() + 1 + found[~crowded]
        open_images = open_images[crowded]
        shares.append(len(open_images) / len(pictures))
        if not len(open_images):
            break
    return numbered(sets.tolist()), shares[0]


def numbered(keys: Sequence[Hashable]) -> np.ndarray:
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


def _near_sets(
    pictures: Sequence[np.ndarray], sketches: np.ndarray, edges: Callable[..., np.ndarray], trees: int
) -> np.ndarray:
    random, sets = np.random.default_rng(0), np.arange(len(pictures))

    def in_leaf(leaf: np.ndarray) -> np.ndarray:
        rows = sketches[leaf]
        products = (rows @ rows.T) * (sets[leaf, None] != sets[leaf])
        return sets[leaf[edges([pictures[image] for image in leaf.tolist()], products)]]

    with ThreadPoolExecutor(usable_cores()) as threads:
        for _ in range(trees if len(pictures) > _LEAF else 1):
            found = list(threads.map(in_leaf, _leaves(sketches, random)))
            sets = linked(len(pictures), *np.concatenate(found, axis=1))[sets]
    return sets


def _near_edges(correlation: float, pictures: Sequence[np.ndarray], products: np.ndarray) -> np.ndarray:
    if not len(suspects := np.flatnonzero((products > correlation - _SKETCH_SLACK).any(1))):
        return np.empty((2, 0), np.int64)
    details = _unit(_high_pass([pictures[image] for image in suspects.tolist()]))
    # An edge per image, to the first of its set: a crowd would have one per pair.
    local = linked(len(suspects), *np.nonzero(details @ details.T > correlation))
    return np.stack([suspects, suspects[leaders(local)]])


def _turned_edges(correlation: float, pictures: Sequence[np.ndarray], products: np.ndarray) -> np.ndarray:
    """Each image against its likeliest few, at every angle and mirrored."""
    if not len(suspects := np.flatnonzero(products.max(1) > 0.8)):
        return np.empty((2, 0), np.int64)
    nearest = np.argsort(-products[np.ix_(suspects, suspects)], axis=1)[:, :_NEIGHBOURS]
    spectra = _ring_spectra([pictures[image] for image in suspects.tolist()])
    both = [np.einsum("irh,inrh->inh", own, spectra[nearest]) for own in (spectra, spectra.conj())]
    best = fft.irfft(np.pad(both, [(0, 0)] * 3 + [(1, 0)]), 2 * _ANGLES).max((0, 3)) * _ANGLES
    first, which = np.nonzero(best > correlation)
    return suspects[np.stack([first, nearest[first, which]])]


def _ring_spectra(pictures: Sequence[np.ndarray]) -> np.ndarray:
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


def _turning_sketch(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Without the fall of strength with the harmonic, which all images share."""
    sizes = 100 * np.abs(_ring_spectra(pictures))
    return _unit(sizes - sizes.mean(1, keepdims=True))


def _in_parts(sketch: Callable[[Sequence[np.ndarray]], np.ndarray], pictures: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([sketch(pictures[at : at + 1024]) for at in range(0, len(pictures), 1024)])


def _leaves(sketches: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    depth = max(0, int(np.ceil(np.log2(len(sketches) / _LEAF))))
    heights = sketches @ random.standard_normal((sketches.shape[1], depth), np.float32)
    leaves = [np.arange(len(sketches))]
    for level in range(depth):
        ordered = (leaf[np.argsort(heights[leaf, level], kind="stable")] for leaf in leaves)
        leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
    return leaves


def _high_pass(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Without the broad shading, which all chest X-rays or all fundus photographs share."""
    pixels = np.stack(pictures).astype(np.float32)
    blur = ndimage.gaussian_filter1d(np.eye(pixels.shape[1], dtype=np.float32), 2, axis=0)
    return pixels - blur @ pixels @ blur.T


def _sketch(pictures: Sequence[np.ndarray]) -> np.ndarray:
    details = _high_pass(pictures)
    basis = fft.dct(np.eye(details.shape[1], dtype=np.float32), norm="ortho", axis=0)[:_SKETCH_SIDE]
    return _unit(basis @ details @ basis.T)


def _unit(arrays: np.ndarray) -> np.ndarray:
    """Rows of length 1. A blank image stays near 0, and so matches nothing."""
    rows = arrays.reshape(len(arrays), -1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
