"""Which files are masks, and which image each belongs to."""

import re
from collections import Counter, defaultdict

from pnpscale.decode.files import SourceFile, fold, without_suffix
from pnpscale.packing.items import shared_names, split_named

_MASK_WORDS = (
    r"masks?|segs?|segmentations?|segmentationclass|labels?|annotations?|gt|ground[ _-]?truths?|trimaps?"
)
_IMAGE_WORDS = r"(?:jpeg)?images?|imgs?|inputs?|originals?|raw"
_BREAK = r"[ _.-]"
_NUMBER = re.compile(rf"{_BREAK}\d+$")
_COMPARED = 64  # images of one name; more are narrowed down by folder first


def is_mask_word(field: str, mask_name: str | None) -> bool:
    """Whether a WebDataset field such as `mask.png` holds a mask."""
    return bool(any(re.fullmatch(_words(mask_name), word) for word in field.split(".")))


def _words(mask_name: str | None) -> str:
    return re.escape(fold(mask_name).strip(" _.-/")) if mask_name else _MASK_WORDS


def pair_masks(
    files: list[SourceFile], mask_name: str | None
) -> tuple[dict[SourceFile, list[SourceFile]], list[SourceFile]]:
    """Each image with its masks, and the masks that belong to no one image."""
    mask_affix = _affix(_words(mask_name), rf"(?:{_BREAK}*\(?\d+\)?)?")
    mask_folder = re.compile(rf"(?:^|{_BREAK})(?:{_words(mask_name)})(?:$|{_BREAK}|tr$|ts$)")
    paths = {file: fold(without_suffix(file.name)).split("/") for file in files}
    shared = shared_names(path[:-1] for path in paths.values())

    def is_mask(path: list[str]) -> bool:
        *folders, stem = path
        # The innermost folder that says either decides: `seg_train/images` holds images.
        telling = [name for name in folders if mask_folder.search(name) or re.fullmatch(_IMAGE_WORDS, name)]
        telling = [name for name in telling if name not in shared]
        return bool(mask_affix.search(stem) or (telling and mask_folder.search(telling[-1])))

    masks = {file: path for file, path in paths.items() if is_mask(path)}
    pairs: dict[SourceFile, list[SourceFile]] = {file: [] for file in files if file not in masks}
    if not masks:
        return pairs, []
    images = _Images({file: paths[file] for file in pairs})
    unmatched: list[SourceFile] = []
    named = {mask: images.find(path[:-1], mask_affix.sub("", path[-1])) for mask, path in masks.items()}
    # A folder whose masks are named after several images is not itself named after one.
    served = Counter(
        folder for folder, _ in {(tuple(masks[mask][:-1]), image) for mask, image in named.items() if image}
    )
    for mask, (*folders, _) in masks.items():
        by_folder = (images.find(folders, name) for name in reversed(folders) if served[tuple(folders)] < 2)
        image = named[mask] or next(filter(None, by_folder), None)
        (pairs[image] if image else unmatched).append(mask)
    return pairs, unmatched


def _affix(words: str, tail: str = "") -> re.Pattern[str]:
    return re.compile(rf"{_BREAK}(?:{words}){tail}$|^(?:{words})(?:{_BREAK}|(?=\d)|$)")


class _Images:
    def __init__(self, paths: dict[SourceFile, list[str]]) -> None:
        self._folders = {image: path[:-1] for image, path in paths.items()}
        self._all_folders = {name for folders in self._folders.values() for name in folders}
        self._named: dict[str, list[SourceFile]] = defaultdict(list)
        image_affix = _affix(_IMAGE_WORDS)
        # A last word that a good share of the images have is a channel or a split, which masks may lack.
        ends = {image: re.fullmatch(rf"(.+){_BREAK}([^ _.-]+)", path[-1]) for image, path in paths.items()}
        uses, stems = Counter(end[2] for end in ends.values() if end), {path[-1] for path in paths.values()}
        for image, (*folders, stem) in paths.items():
            end = ends[image]
            common = end and uses[end[2]] > max(len(paths) / 5, 1) and end[1] not in stems
            for name in {stem, image_affix.sub("", stem), end[1] if end and common else stem}:
                # With its folder too, which finds one among thousands of `patient/image.png` at once.
                for key in {name, *(f"{folder}/{name}" for folder in folders)}:
                    self._named[key].append(image)
        self._numbered = {_NUMBER.sub("", path[-1]) for path in paths.values() if _NUMBER.search(path[-1])}

    def find(self, folders: list[str], name: str) -> SourceFile | None:
        """By a mask's bare name, or by that without a running number."""
        unnumbered = _NUMBER.sub("", name)
        names = [name, *([] if unnumbered in self._numbered else [unnumbered])]
        name = next((name for name in names if name in self._named), name)
        found = self._named.get(name, [])
        if len(found) > _COMPARED:
            narrowed = (self._named[key] for folder in folders if (key := f"{folder}/{name}") in self._named)
            found = min(narrowed, key=len, default=[])
        scores = {
            image: (len(set(folders) & set(self._folders[image])), folders == self._folders[image])
            for image in found
            if self._may_hold(folders, self._folders[image])
        }
        highest = max(scores.values(), default=None)
        best = [image for image, score in scores.items() if score == highest]
        return best[0] if len(best) == 1 else None

    def _may_hold(self, mask: list[str], image: list[str]) -> bool:
        """A mask in one split, class or patient's folder is not that of an image in another's."""
        splits = [set(map(split_named, folders)) - {None} for folders in (mask, image)]
        same_split = not all(splits) or splits[0] == splits[1]
        return same_split and set(mask) & self._all_folders <= set(image)
