"""`pack` from end to end: facts about each case, one plan for the set, and then the shards."""

import dataclasses
import tempfile
from functools import partial

import numpy as np
from upath import UPath

from pnpscale.config.pack import PackConfig
from pnpscale.data.compression import npy_bytes
from pnpscale.data.dataset import INDEX, MASK_INDEX, ROW_INDEX, SPLITS, VOLUME_INDEX, Dataset, with_questions
from pnpscale.data.row_encoding import RowEncoding
from pnpscale.data.writer import write_indexes
from pnpscale.decode.labels import LABEL_NAMES, Label
from pnpscale.decode.masks import MaskEncoding
from pnpscale.decode.pixels import Scale
from pnpscale.decode.volume_files import is_volume
from pnpscale.packing.audit import audit_page
from pnpscale.packing.column_kinds import column_aucs
from pnpscale.packing.duplicates import mark_duplicates, report_duplicates
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.mask_plan import decide_encodings, decide_turning
from pnpscale.packing.patients import guess_patients
from pnpscale.packing.publishing import earlier_pack, publish, staging
from pnpscale.packing.questions import check_names, settle
from pnpscale.packing.repacking import earlier_splits, pack_to_follow, source_keys, splitting_keys
from pnpscale.packing.scale_plan import decide_scale
from pnpscale.packing.scan import Scan, is_worth_processes, load_mask, load_scaled, scan_images
from pnpscale.packing.shape_plan import decide_shape
from pnpscale.packing.shards import Spooled, key_of, statistics_of, write_shards
from pnpscale.packing.shortcut import probe_shortcut
from pnpscale.packing.sources.images import find_items, source_files
from pnpscale.packing.sources.outlines import DrawnMask
from pnpscale.packing.sources.rows import Schema, case_tables, find_rows, fit_encoding, mark_repeats
from pnpscale.packing.sources.webdataset import index_split
from pnpscale.packing.splits import leave_out_leaks, make_splits
from pnpscale.packing.volumes import PackedVolumes
from pnpscale.system.errors import UserError
from pnpscale.system.outputs import claimed
from pnpscale.system.storage import is_local, locate, reporting_outages, stream_csv, write_whole
from pnpscale.system.workers import Workers

MOST_CLASSES = 64  # that are recorded; more are ids or free text


def pack(config: PackConfig, workers: Workers | None = None) -> Dataset:
    if config.fold is not None and config.fold >= config.folds:
        raise UserError(f"fold={config.fold} is not allowed: {config.folds} folds count from 0.")
    check_names(config.questions)
    out, findings, workers = locate(config.out), Findings(), workers or Workers(config.workers)
    inputs = [config.source, *(name for name in config.labels if name != "none")]
    with reporting_outages(out), claimed(out, "dataset.json", [out], inputs) as lease:
        earlier = pack_to_follow(config, earlier_pack(out))
        found, schema = _find(config, findings)
        with staging(out, workers.resumes) as folder, tempfile.TemporaryDirectory() as scratch:
            spool = folder / "spool" if workers.resumes or is_local(out) else UPath(scratch)
            with workers.started(spool, [config.source]):
                dataset = _stage(folder, found, schema, earlier, config, Scan(workers), findings)
            lease.renew()
            dataset = publish(dataset, out)
    for name, split in dataset.splits.items():
        counts = ", ".join(
            f"{count} {LABEL_NAMES[Label(at)]}" for at, count in enumerate(split.labels) if count
        )
        print(f"{name:<12}{split.samples:>8}  {counts}")
    count = sum(split.samples for split in dataset.splits.values())
    print(f"Packed {count} {findings.noun} into {out}. Look at {out / 'audit.html'} before training.")
    return dataset


def _find(config: PackConfig, findings: Findings) -> tuple[list[Item], Schema]:
    files = source_files(config)
    if tables := case_tables(files, config):
        found, schema = find_rows(tables, files, config, findings)
    else:
        found, schema = find_items(files, config, findings), Schema({}, None)
    if config.questions and (found[0].record or not (found[0].labels or found[0].masks)):
        raise UserError("questions= takes labelled images, masks or rows, and no WebDataset shards.")
    return found, schema


def _stage(
    folder: UPath,
    found: list[Item],
    schema: Schema,
    earlier: Dataset | None,
    config: PackConfig,
    scan: Scan,
    findings: Findings,
) -> Dataset:
    """Write all of the pack into `folder`, but for its manifest."""
    volumes, scale, masks, scan.workers.worth_processes = None, None, None, is_worth_processes(found)
    if sum(is_volume(item.image) for item in found) > len(found) / 2:
        volumes = PackedVolumes(found, config, scan, findings)
        found = volumes.items
    else:
        found, scale, masks = _read(found, config, scan, findings)
    _find_repeats(found, config, scan, findings)
    items = leave_out_leaks(found, findings)
    sources = source_keys(items, scan)
    make_splits(items, config, findings, earlier_splits(earlier, items, sources) if earlier else None)
    pictured = [item for item in items if item.image is not None]
    if pictured and all(item.split != "train" for item in pictured):
        raise UserError("No training case has an image. Leave that column out with exclude=.")
    channels = config.channels or _choose_channels(pictured, scan, findings)
    auc = probe_shortcut(pictured, scan.workers, findings) if config.task == "classify" else None
    encoding, aucs = fit_encoding(items, schema, config, findings), column_aucs(items, schema.kinds, findings)

    splits = np.array([SPLITS.index(str(item.split)) for item in items])
    shuffled = np.random.default_rng(config.seed).permutation(len(items))
    order = np.arange(len(items)) if items[0].record else shuffled
    order = order[np.argsort(splits[order], kind="stable")]
    ordered = [items[at] for at in order]
    if items[0].record:
        dataset = _index(folder, ordered, scan.workers, channels, config, masks)
    else:
        dataset = _write(folder, ordered, scan.workers, channels, config, encoding, volumes)
    dataset = dataclasses.replace(
        dataset,
        preprocessing=dataclasses.replace(dataset.preprocessing, scale=scale),
        classes=findings.classes if len(findings.classes) <= MOST_CLASSES else {},
        audit=findings.doubts,
        splitting=splitting_keys(config),
    )
    for at, name in enumerate(SPLITS):
        write_whole(folder / f"{name}.keys.npy", npy_bytes(sources[order[splits[order] == at]]))
    rows = (
        (key_of(at), item.name, item.split, int(item.label), item.group) for at, item in enumerate(ordered)
    )
    stream_csv(folder / "samples.csv", ("key", "source", "split", "label", "group"), rows)
    blank = [""] * len(findings.columns)
    cells = (
        (key_of(at), *(blank if item.cells is None else findings.cells[item.cells]))
        for at, item in enumerate(ordered)
    )
    stream_csv(folder / "subgroups.csv", ("key", *findings.columns), cells if findings.columns else ())
    stream_csv(folder / "left_out.csv", ("source", "reason"), findings.left_out)
    write_whole(folder / "audit.html", audit_page(dataset, found, items, scan, findings, auc, aucs).encode())
    return dataset


def _read(
    found: list[Item], config: PackConfig, scan: Scan, findings: Findings
) -> tuple[list[Item], Scale | None, MaskEncoding | None]:
    """Facts about each case, then the plan for the set, then what had to wait for it. Bad items are gone."""
    pictured = [item for item in found if item.image is not None]
    shape = decide_shape(pictured, config.size, findings)
    scan_images(pictured, shape, scan, findings)
    if config.task == "segment":
        _match_masks([item for item in pictured if item in scan.facts], scan, config, findings)
    found = findings.settle_problems(found, config.skip_bad)
    pictured = [item for item in found if item.image is not None]
    deep = {item: own for item in pictured if (own := scan.facts[item].brightness)}
    scale = decide_scale(list(deep.values()), len(pictured) - len(deep), config.intensity, findings)
    for item, pixels in scan.map(partial(load_scaled, scale), shape, list(deep), "Scaling"):
        item.pixels = pixels
    masks = _load_masks(found, shape, config, scan, findings) if config.task == "segment" else None
    return found, scale, masks


def _find_repeats(found: list[Item], config: PackConfig, scan: Scan, findings: Findings) -> None:
    pictured = [item for item in found if item.image is not None]
    if pictured:
        mark_duplicates(pictured, scan)
    if not config.group and not any(item.patient for item in found):
        guess_patients(pictured, [scan.facts[item].patient for item in pictured], findings)
    mark_repeats([item for item in found if item.image is None], len(pictured))
    report_duplicates(found, findings)


def _match_masks(items: list[Item], scan: Scan, config: PackConfig, findings: Findings) -> None:
    facts = {item: scan.facts[item] for item in items}
    pairs = [
        (item.name, own.shape, own.orientation, mask) for item, own in facts.items() for mask in own.masks
    ]
    as_stored = decide_turning(pairs, config.masks_follow)
    for item, own in facts.items():
        for file, mask in zip(item.masks, own.masks, strict=True):
            item.mask_orientation = own.orientation if as_stored and mask.orientation == 1 else 1
            height, width = mask.shape[:: -1 if item.mask_orientation >= 5 else 1]
            if (height, width) != own.shape:
                sizes = f"it is {own.shape[1]}×{own.shape[0]} pixels, but its mask "
                findings.problems.append((item.name, f"{sizes}{file.name} is {width}×{height}"))
            elif item.record and item.mask_orientation != 1:
                findings.problems.append(
                    (item.name, "its mask lacks its EXIF turn, which a shard cannot get")
                )


def _load_masks(
    items: list[Item], shape: list[int], config: PackConfig, scan: Scan, findings: Findings
) -> MaskEncoding:
    if not isinstance(items[0].masks[0], DrawnMask):
        encodings = decide_encodings(
            [mask for item in items for mask in scan.facts[item].masks], config, findings
        )
    elif config.questions:
        raise UserError("With task=segment, questions= takes mask files, and no outlines.")
    else:
        encodings = [MaskEncoding([Label.P], [Label.AMBIGUOUS], [Label.IGNORE], blurred=False)]
    if several := sum(len(item.masks) > 1 for item in items):
        findings.note(f"{several} images have several masks; each gets their union.")
    foreground = 0.0
    for item, (mask, truth, shares) in scan.map(partial(load_mask, encodings), shape, items, "Reading masks"):
        item.mask, item.truth, item.label = mask, truth, Label(any(shares))
        item.labels = [int(share > 0) for share in shares] if len(encodings) > 1 else []
        foreground += float(np.mean(shares)) / len(items)
    findings.note(f"{foreground:.1%} of the pixels are P.")
    if foreground > 0.5:
        findings.doubt("Most pixels are P.", "If the masks are black on white, give positive=0.")
    if len(encodings) > 1:
        settle(items, config.questions, findings)
    return encodings[0]


def _choose_channels(items: list[Item], scan: Scan, findings: Findings) -> int:
    coloured = sum(scan.facts[item].coloured for item in items)
    channels = 3 if coloured > 0.01 * len(items) else 1
    if 0 < coloured < len(items):
        findings.note(
            f"{coloured} of the {len(items)} images have colour; all are packed "
            f"{'in colour' if channels == 3 else 'as gray'}. channels={4 - channels} changes that."
        )
    return channels


def _write(
    folder: UPath,
    items: list[Item],
    workers: Workers,
    channels: int,
    config: PackConfig,
    encoding: RowEncoding | None,
    volumes: PackedVolumes | None,
) -> Dataset:
    questions = config.questions if len(config.questions) > 1 else []
    of_masks = VOLUME_INDEX if volumes else MASK_INDEX
    layout = with_questions(
        ROW_INDEX if encoding else of_masks if config.task == "segment" else INDEX, len(questions)
    )
    # Patches of volumes are read by offset.
    compress = not volumes and (not is_local(folder) if config.compress is None else config.compress)
    source = volumes.source if volumes else Spooled(channels, bool(encoding))
    written, statistics = write_shards(folder, items, source, layout, compress, workers)
    preprocessing = (
        volumes.preprocessing if volumes else dataclasses.replace(statistics.result(), rows=encoding)
    )
    positive = config.positive or ([] if questions else config.questions)
    return dataclasses.replace(
        write_indexes(folder, config.task, positive, preprocessing, written), questions=questions
    )


def _index(
    folder: UPath,
    items: list[Item],
    workers: Workers,
    channels: int,
    config: PackConfig,
    encoding: MaskEncoding | None,
) -> Dataset:
    statistics = statistics_of([item for item in items if item.split == "train"], channels, workers)
    indexes = {split: index_split([item for item in items if item.split == split]) for split in SPLITS}
    dataset = write_indexes(folder, config.task, config.positive, statistics.result(), indexes)
    masks = dataclasses.asdict(encoding) if encoding else None
    return dataclasses.replace(dataset, foreign=True, mask_encoding=masks)
