"""A source in any of the supported layouts to items, with their classes, masks, patients and splits."""

from pnpscale.config.pack import PackConfig
from pnpscale.data.files import is_image, list_files
from pnpscale.data.items import Findings, Item
from pnpscale.data.labels import assign_labels, classes_from_folders, splits_from_folders
from pnpscale.data.pairing import pair_masks
from pnpscale.data.patients import guess_patients, match_patients


def find_items(config: PackConfig, findings: Findings) -> list[Item]:
    images = [file for file in list_files(config.source) if is_image(file)]
    if config.task == "segment":
        pairs, unmatched = pair_masks(images, config.mask_name)
        items = [Item(image.name, image, masks) for image, masks in pairs.items()]
    else:
        items = [Item(image.name, image) for image in images]
    splits_from_folders(items, config)
    for item, category in zip(items, classes_from_folders(items, config.positive), strict=True):
        item.category = category
    if config.task == "classify":
        assign_labels(items, config, findings)
    if config.group:
        match_patients(items, config.group, findings)
    else:
        guess_patients(items, findings)
    return items
