"""A source in any of the supported layouts to items, with their classes, masks, patients and splits."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from pnpscale.config.pack import PackConfig
from pnpscale.decode.files import SourceFile, is_image, list_files, outside, without_suffix
from pnpscale.decode.image_names import ImageNames
from pnpscale.decode.labels import label_key
from pnpscale.decode.tables import TABLE_SUFFIXES, column_key
from pnpscale.decode.volume_files import VolumeFiles, gathered, is_volume
from pnpscale.packing.classes import classes_from_folders, splits_from_folders
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.patients import match_patients, patient_columns
from pnpscale.packing.sources.annotations import (
    Rows,
    labels_from_classes,
    labels_from_rows,
    patients_from_rows,
    splits_from_rows,
)
from pnpscale.packing.sources.label_tables import LabelTable, read_label_table, splits_from_lists, table_split
from pnpscale.packing.sources.mask_pairs import pair_masks
from pnpscale.packing.sources.medmnist import read_medmnist
from pnpscale.packing.sources.outlines import DrawnMask, outlined_items
from pnpscale.packing.sources.webdataset import read_shards
from pnpscale.packing.subgroups import keep_cells, subgroup_columns
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate


def source_files(config: PackConfig) -> list[SourceFile]:
    return outside(list_files(config.source), [locate(config.out)])


def find_items(files: list[SourceFile], config: PackConfig, findings: Findings) -> list[Item]:
    items, rows = _items(files, config, findings)
    if not items:
        findings.settle_problems(items, skip=False)
        raise UserError(f"{config.source} holds no samples.")
    splits_from_folders(items)
    splits_from_lists(files, items, findings)
    unlabelled, taken, named = config.labels == ["none"], set[str](), config.positive or config.questions
    classify = config.task == "classify" and not unlabelled
    folders = classes_from_folders(items, named) if not rows else []
    in_folders = bool(set(map(label_key, named)) & {label_key(name) for name in folders if name})
    from_rows = classify and bool(config.labels or config.label_column or not in_folders)
    if (
        not unlabelled
        and (config.labels or not rows)
        and not any(isinstance(mask, DrawnMask) for mask in items[0].masks)
    ):
        rows = _table_rows(files, items, config, from_rows, findings)
    splits_from_rows(rows, config, findings)

    if from_rows and (config.labels or config.label_column or any(row for _, row in rows)):
        taken = labels_from_rows(items, rows, config, findings)
    elif classify and (named or len(set(folders) - {None}) > 1):
        for item, folder in zip(items, folders, strict=False):
            item.category = folder
            if folder is None:
                findings.problems.append((item.name, "it is in no class folder"))
        labels_from_classes(items, config, findings)
    elif config.task == "classify":
        findings.note("There are no labels, so the images are packed as unlabelled.")
    else:  # class folders still make fairer splits
        for item, folder in zip(items, folders if len(set(folders)) <= 20 else [], strict=False):
            item.category = folder

    if config.resplit:
        for item in items:
            item.split = None
    keys = dict.fromkeys(key for _, row in rows for key in row)
    columns = {key: [row.get(key, "") for _, row in rows] for key in keys}
    findings.columns = subgroup_columns(columns)
    keep_cells((item for item, _ in rows), columns, findings)
    if config.group != "none":
        columns = {key: cells for key, cells in columns.items() if key not in taken}
        named = [column_key(config.group)] if config.group else patient_columns(columns)
        if named and named[0] in columns:
            patients_from_rows(rows, named[0], findings)
        elif config.group:
            match_patients(items, config.group, findings)
    return items


def _items(files: list[SourceFile], config: PackConfig, findings: Findings) -> tuple[list[Item], Rows]:
    """The images, and the rows that came with them."""

    def ending(*suffixes: str) -> list[SourceFile]:
        return [file for file in files if file.name.lower().endswith(suffixes)]

    images, shards, arrays = list(filter(is_image, files)), ending(".tar", ".tar.gz", ".tgz"), ending(".npz")
    rows: Rows = []
    if images:
        named = [
            file
            for name in config.labels
            if name.lower().endswith(".json")
            for file in named_tables(name, files)
        ]
        drawn = (
            outlined_items(images, named or ending(".json"), config, findings)
            if config.task == "segment"
            else []
        )
        items = drawn or _image_items(
            _with_volumes(images, ending(*TABLE_SUFFIXES), config), config, findings
        )
        packed = images + ending(".json") * bool(drawn)
    elif shards or len(arrays) == 1:
        rows = read_shards(shards, config.mask_name, findings) if shards else read_medmnist(arrays[0])
        items, packed = [item for item, _ in rows], shards or arrays
    else:
        raise UserError(
            f"{config.source} holds no images, table, WebDataset shards or single .npz file"
            + (f", only {short_list(file.name for file in files)}." if files else ".")
        )
    if others := {file.name for file in files} - {file.name for file in packed + ending(*TABLE_SUFFIXES)}:
        findings.note(f"These files are not images and were passed over: {short_list(others)}.")
    if config.task == "classify":
        for item in items:
            item.masks = ()
    elif not any(item.masks for item in items):
        raise UserError(
            "No image has a mask. Masks go in a folder such as masks/ under their image's name, or beside it "
            "as NAME_mask.png. Name another folder or suffix with mask_name=. Outlines may be in COCO or "
            "LabelMe files."
        )
    else:
        findings.problems += [(item.name, "it has no mask") for item in items if not item.masks]
    return items, rows


def _with_volumes(images: list[SourceFile], tables: list[SourceFile], config: PackConfig) -> list[SourceFile]:
    """Slices stay images if each has its own mask, or its own row in a table."""
    whole = gathered(images, config.series)
    slices = [file.parts[0] for file in whole if isinstance(file, VolumeFiles) and file.is_series][:8]
    if config.series is not None or not slices:
        return whole
    stems = [without_suffix(posixpath.basename(file.name)).encode() for file in slices]
    tables = tables + [file for name in config.labels if locate(name).is_file() for file in list_files(name)]
    listed = any(len(stem) > 4 and stem in file.read() for file in tables for stem in stems)
    masked = config.task == "segment" and not any(map(is_volume, images))
    return gathered(images, False) if listed or masked else whole


def _image_items(images: list[SourceFile], config: PackConfig, findings: Findings) -> list[Item]:
    pairs, unmatched = pair_masks(images, config.mask_name)
    if config.mask_name:  # masks of something else may lie beside them
        bare = [file for file, masks in pairs.items() if not masks]
        others = set(bare) - set(pair_masks(list(pairs), None)[0])
        pairs = {file: masks for file, masks in pairs.items() if file not in others}
    if config.task == "segment":
        if contest := [
            file for file, masks in pairs.items() if not masks and "imagests/" in file.name.lower()
        ]:
            findings.note(f"{len(contest)} files in imagesTs have no masks, and were passed over.")
            pairs = {file: pairs[file] for file in sorted(pairs.keys() - contest, key=lambda file: file.name)}
        findings.problems += [(mask.name, "it is a mask, and no one image matches it") for mask in unmatched]
        return [Item(image.name, image, masks) for image, masks in pairs.items()]
    masks = {mask for masks in pairs.values() for mask in masks}
    if (_folder_names(masks) - _folder_names(pairs)) & set(map(label_key, config.positive)):
        masks = set()  # a class that happens to be called `mask`
    if masks:
        findings.note(f"{len(masks)} files are masks, which only task=segment packs.")
    return [Item(image.name, image) for image in images if image not in masks]


def _folder_names(files: Iterable[SourceFile]) -> set[str]:
    return {label_key(name) for file in files for name in file.name.split("/")[:-1]}


def _table_rows(
    files: list[SourceFile], items: list[Item], config: PackConfig, for_labels: bool, findings: Findings
) -> Rows:
    """The rows of the tables in `labels`, or else of those in the source that name images."""
    found = [
        file
        for file in files
        if file.name.lower().endswith(TABLE_SUFFIXES) and not file.name.lower().endswith(".txt")
    ]
    found = [file for file in found if "submission" not in file.name.lower()]  # a contest's blank form
    candidates = [file for name in config.labels for file in named_tables(name, files)] or found
    if not candidates:
        return []
    names = ImageNames({item.name: item for item in items})
    folders: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        for folder in PurePosixPath(item.name).parents[:-1]:
            folders[str(folder)].append(item)
    tables: list[LabelTable] = []
    faults = []
    for file in candidates:
        try:
            tables.append(read_label_table(file, names, folders, config.id_column, config.split_column))
        except UserError as error:
            faults.append(str(error))
    if faults and (config.labels or (for_labels and (config.positive or config.questions) and not tables)):
        raise UserError("\n".join(faults))
    for fault in faults:
        findings.note(f"A table was passed over: {fault}")
    _splits_from_table_names(tables, findings)
    for table in tables:
        if for_labels or config.labels:
            findings.problems += table.problems
        if table.strays:
            findings.warn(
                f"{len(table.strays)} rows of {table.name} name no image: {short_list(table.strays, 20)}."
            )
            findings.left_out += [
                (text, f"{table.name} names it, but there is no such image") for text in table.strays
            ]
    return [
        (item, {key: cell for key, cell in row.items() if key != table.id_column})
        for table in tables
        for item, row in table.rows
    ]


def named_tables(name: str, files: list[SourceFile]) -> list[SourceFile]:
    """A path of its own, or one inside the source."""
    if locate(name).exists():
        found = list_files(name)
    else:
        found = [file for file in files if f"/{posixpath.normpath(name)}/" in f"/{file.name}/"]
    if len(found) > 1:
        found = [file for file in found if file.name.lower().endswith(TABLE_SUFFIXES)]
    if not found:
        raise UserError(f"labels={name} is no CSV or other table, neither here nor inside the source.")
    return found


def _splits_from_table_names(tables: list[LabelTable], findings: Findings) -> None:
    if len({table_split(table.name) for table in tables}) < 2:
        return
    named_in: dict[Item, dict[str, str]] = defaultdict(dict)
    for table in tables:
        if split := table_split(table.name):
            for item, _ in table.rows:
                item.split, named_in[item][split] = split, table.name
    findings.problems += [
        (item.name, f"the tables of several splits name it: {short_list(found.values())}")
        for item, found in named_in.items()
        if len(found) > 1
    ]
