"""Which files are masks, and which image each belongs to."""

import re
from collections import defaultdict

from pnpscale.data.files import SourceFile, fold, without_suffix
from pnpscale.data.items import split_named

_MASK_WORDS = (
    r"masks?|segs?|segmentations?|segmentationclass|labels?|annotations?|gt|ground[ _-]?truths?|trimaps?"
)
_IMAGE_WORDS = r"(?:jpeg)?images?|imgs?|inputs?|originals?|raw"
_BREAK = r"[ _.-]"


def is_mask_word(field: str, mask_name: str | None) -> bool:
    """Whether a WebDataset field such as `mask.png` holds a mask."""
    return bool(re.fullmatch(_words(mask_name), field.partition(".")[0]))


def _words(mask_name: str | None) -> str:
    return re.escape(fold(mask_name).strip(" _.-/")) if mask_name else _MASK_WORDS


def pair_masks(
    files: list[SourceFile], mask_name: str | None
) -> tuple[dict[SourceFile, list[SourceFile]], list[SourceFile]]:
    """Each image with its masks, and the masks that belong to no one image."""
    words = _words(mask_name)
    mask_folder = re.compile(rf"(?:^|{_BREAK})(?:{words})(?:$|{_BREAK}|tr$|ts$)")
    mask_affix = re.compile(rf"{_BREAK}(?:{words})(?:{_BREAK}*\(?\d+\)?)?$|^(?:{words})(?:{_BREAK}|(?=\d)|$)")
    image_affix = re.compile(rf"{_BREAK}(?:{_IMAGE_WORDS})$|^(?:{_IMAGE_WORDS})(?:{_BREAK}|(?=\d)|$)")
    paths = {file: fold(without_suffix(file.name)).split("/") for file in files}
    shared = set.intersection(*(set(path[:-1]) for path in paths.values()))

    pairs: dict[SourceFile, list[SourceFile]] = {}
    images_named, masks = defaultdict(list), []
    for file, (*folders, stem) in paths.items():
        if mask_affix.search(stem) or any(mask_folder.search(name) for name in set(folders) - shared):
            masks.append(file)
            continue
        pairs[file] = []
        for name in {stem, image_affix.sub("", stem)}:
            images_named[name].append(file)
            for folder in folders:  # finds one among thousands of `patient/image.png` at once
                images_named[f"{folder}/{name}"].append(file)

    unmatched = []
    for mask in masks:
        *folders, stem = paths[mask]
        bare = mask_affix.sub("", stem)
        # Its own name; that without a running number; or a folder named after the image.
        names = [bare, re.sub(rf"{_BREAK}\d+$", "", bare), *reversed(folders)]
        candidates = next((_named(images_named, name, folders) for name in names if name in images_named), [])
        if image := _nearest(folders, {image: paths[image][:-1] for image in candidates}):
            pairs[image].append(mask)
        else:
            unmatched.append(mask)
    return pairs, unmatched


def _named(images: dict[str, list[SourceFile]], name: str, folders: list[str]) -> list[SourceFile]:
    narrowed = (images[key] for folder in folders if (key := f"{folder}/{name}") in images)
    return images[name] if len(images[name]) <= 16 else min(narrowed, key=len, default=[])


def _nearest(folders: list[str], images: dict[SourceFile, list[str]]) -> SourceFile | None:
    """The one image, not of another split, that shares the most folder names with the mask."""
    splits = set(map(split_named, folders)) - {None}
    scores = {}
    for image, image_folders in images.items():
        image_splits = set(map(split_named, image_folders)) - {None}
        if not splits or not image_splits or splits == image_splits:
            scores[image] = (len(set(folders) & set(image_folders)), folders == image_folders)
    best = [image for image, score in scores.items() if score == max(scores.values())]
    return best[0] if len(best) == 1 else None
