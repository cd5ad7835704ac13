"""Masks from the outlines in COCO and LabelMe files."""

import base64
import io
import json
import math
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from PIL import Image, ImageDraw

from pnpscale.config.pack import PackConfig
from pnpscale.decode.files import SourceFile
from pnpscale.decode.image_names import ImageNames
from pnpscale.decode.images import refusing_damage
from pnpscale.decode.labels import LABEL_NAMES, Label, label_key
from pnpscale.decode.masks import read_mask
from pnpscale.decode.pixels import check_extent
from pnpscale.decode.tables import text_of
from pnpscale.packing.items import Findings, Item, split_named
from pnpscale.packing.sources.label_tables import table_split
from pnpscale.packing.sources.mask_pairs import pair_masks
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError


@dataclass(frozen=True, eq=False)
class DrawnMask(SourceFile):
    """It reads as a PNG file of `Label` values."""

    extent: tuple[int, int] = (0, 0)  # height and width
    regions: Sequence[tuple[Label, dict[str, Any]]] = ()

    def read(self, limit: int | None = None) -> bytes:
        with refusing_damage():
            check_extent(math.prod(self.extent), 1)
            mask = Image.new("L", self.extent[::-1])
            for label, region in sorted(self.regions, key=lambda each: -each[0]):  # P last, and so on top
                (_draw_labelme if "points" in region else _draw_coco)(mask, int(label), region)
        mask.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()


def outlined_items(
    images: list[SourceFile], files: list[SourceFile], config: PackConfig, findings: Findings
) -> list[Item]:
    """Nothing if no file has outlines, or the images have mask files and labels= names no outlines."""
    if not files or (not config.labels and any(pair_masks(images, config.mask_name)[0].values())):
        return []
    described = [(file, *image) for file in files for image in _described(file)]
    classes = {label_key(name): name for *_, regions in described for name, _ in regions}
    if not classes:
        return []
    meanings = dict.fromkeys(classes, Label.NOT_P if config.positive else Label.P)
    for key, label in (("positive", Label.P), ("ambiguous", Label.AMBIGUOUS), ("ignore", Label.IGNORE)):
        for name in getattr(config, key):
            if label_key(name) not in classes:
                raise UserError(
                    f"{key}={name} is not one of the outlines, which are: {short_list(classes.values(), 20)}."
                )
            meanings[label_key(name)] = label
    findings.classes = {key: int(label) for key, label in meanings.items() if label <= Label.P}
    findings.note(
        "Outlines are read as "
        + "; ".join(f"{classes[key]}: {LABEL_NAMES[label]}" for key, label in sorted(meanings.items())[:20])
        + "."
    )
    items = {image.name: Item(image.name, image) for image in images}
    names, by_name = ImageNames(items), len({table_split(file.name) for file, *_ in described}) > 1
    for file, name, extent, regions in described:
        split = table_split(file.name)
        beside = posixpath.join(posixpath.dirname(file.name), PureWindowsPath(name).name)
        found = (
            names.find(beside)
            or names.find(name)
            or names.find(PureWindowsPath(name).name)
            or names.find(file.name[: -len(".json")])
        )
        found = [
            item for item in found if split and split_named(posixpath.dirname(item.name)) == split
        ] or found
        if len(found) != 1:
            findings.problems.append((f"{file.name}: {name}", "no one image matches these outlines"))
            continue
        drawn = [(meanings[label_key(kind)], region) for kind, region in regions if meanings[label_key(kind)]]
        found[0].masks = [*found[0].masks, DrawnMask(file.name, file.path, 0, extent=extent, regions=drawn)]
        found[0].split = split if by_name else None
    return list(items.values())


def _described(file: SourceFile) -> list[tuple[str, tuple[int, int], list[tuple[str, dict[str, Any]]]]]:
    """Each image's name and extent, and its regions with their classes."""
    try:
        content = json.loads(text_of(file))
        if isinstance(content, dict) and "shapes" in content:
            regions = [(str(shape["label"]), shape) for shape in content["shapes"]]
            return [(content["imagePath"], (content["imageHeight"], content["imageWidth"]), regions)]
        if not (isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()):
            return []
        classes = {each["id"]: str(each["name"]) for each in content["categories"]}
        by_image = defaultdict(list)
        for region in content["annotations"]:
            by_image[region["image_id"]].append((classes[region["category_id"]], region))
        return [
            (each["file_name"], (each["height"], each["width"]), by_image[each["id"]])
            for each in content["images"]
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file.name} cannot be read as COCO or LabelMe outlines: {error!r}.") from None


def _draw_coco(mask: Image.Image, label: int, region: dict[str, Any]) -> None:
    from pycocotools import mask as coco

    if not (outline := region.get("segmentation")):
        raise UserError("it has a box without an outline")
    if isinstance(outline, list):
        outline = coco.merge(coco.frPyObjects(outline, mask.height, mask.width))
    elif isinstance(outline["counts"], list):
        outline = coco.frPyObjects(outline, mask.height, mask.width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        mask.paste(label, mask=Image.fromarray(coco.decode(outline) > 0))


def _draw_labelme(mask: Image.Image, label: int, region: dict[str, Any]) -> None:
    """With Pillow, and at LabelMe's own widths. Its package would bring Qt."""
    draw, kind = ImageDraw.Draw(mask), region.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in region["points"]]
    xs, ys = zip(*points, strict=True)
    if kind in ("circle", "point"):
        draw.circle(points[0], math.dist(*points) if kind == "circle" else 5, label)
    elif kind == "rectangle":
        draw.rectangle((min(xs), min(ys), max(xs), max(ys)), label)
    elif kind in ("line", "linestrip"):
        draw.line(points, label, 10)
    elif kind == "mask":
        inside = read_mask(base64.b64decode(region["mask"]))[0] > 0
        mask.paste(label, (int(min(xs)), int(min(ys))), Image.fromarray(inside))
    else:
        draw.polygon(points, label)
