"""`pack` from end to end: facts about each case, one plan for the set, and then the shards."""

import dataclasses
import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np
from upath import UPath

from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.data.row_encoding import RowEncoding
from pnpscale.data.writer import PixelStatistics, Sample, npy_bytes, write_dataset, write_indexes
from pnpscale.decode.images import with_channels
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
from pnpscale.packing.scan import Mapper, Scan, Spool, load_mask, load_scaled, parallel, scan_images
from pnpscale.packing.shape_plan import decide_shape
from pnpscale.packing.shortcut import probe_shortcut
from pnpscale.packing.sources.images import find_items, source_files
from pnpscale.packing.sources.outlines import DrawnMask
from pnpscale.packing.sources.rows import Schema, case_tables, find_rows, fit_encoding, mark_repeats
from pnpscale.packing.sources.webdataset import index_split
from pnpscale.packing.splits import leave_out_leaks, make_splits
from pnpscale.packing.volumes import PackedVolumes
from pnpscale.system.errors import UserError
from pnpscale.system.outputs import claimed
from pnpscale.system.storage import locate, reporting_outages, write_csv, write_whole

MOST_CLASSES = 64  # that are recorded; more are ids or free text


def pack(config: PackConfig) -> Dataset:
    if config.fold is not None and config.fold >= config.folds:
        raise UserError(f"fold={config.fold} is not allowed: {config.folds} folds count from 0.")
    check_names(config.questions)
    out, findings = locate(config.out), Findings()
    inputs = [config.source, *(name for name in config.labels if name != "none")]
    with (
        reporting_outages(out),
        claimed(out, "dataset.json", [out], inputs) as lease,
        tempfile.TemporaryFile() as spool,
    ):
        earlier = pack_to_follow(config, earlier_pack(out))
        files, scan = source_files(config), Scan(Spool(spool), Spool(spool), Spool(spool), Spool(spool))
        if tables := case_tables(files, config):
            found, schema = find_rows(tables, files, config, findings)
        else:
            found, schema = find_items(files, config, findings), Schema({}, None)
        if config.questions and (found[0].record or not (found[0].labels or found[0].masks)):
            raise UserError("questions= takes labelled images, masks or rows, and no WebDataset shards.")
        volumes, scale, masks = None, None, None
        if sum(is_volume(item.image) for item in found) > len(found) / 2:
            volumes = PackedVolumes(found, config, scan, findings)
            found = volumes.items
        else:
            found, scale, masks = _read(found, config, scan, findings)
        _find_repeats(found, config, scan, findings)
        items = leave_out_leaks(found, findings)
        sources = source_keys(items, {item: facts.digest for item, facts in scan.facts.items()})
        make_splits(items, config, findings, earlier_splits(earlier, sources) if earlier else None)
        pictured = [item for item in items if item.image is not None]
        if pictured and all(item.split != "train" for item in pictured):
            raise UserError("No training case has an image. Leave that column out with exclude=.")
        channels = config.channels or _choose_channels(pictured, scan, findings)
        auc = probe_shortcut(pictured, scan.pixels, findings) if config.task == "classify" else None
        encoding, aucs = (
            fit_encoding(items, schema, config, findings),
            column_aucs(items, schema.kinds, findings),
        )
        with staging(out) as folder:
            if items[0].record:
                dataset, keys = _index(folder, items, scan, channels, config, masks)
            else:
                dataset, keys = _write(folder, items, scan, channels, config, encoding, volumes)
            for name in SPLITS:
                own = np.array([sources[item] for item in keys if item.split == name], "<u8")
                write_whole(folder / f"{name}.keys.npy", npy_bytes(own))
            classes = findings.classes if len(findings.classes) <= MOST_CLASSES else {}
            dataset = dataclasses.replace(
                dataset,
                preprocessing=dataclasses.replace(dataset.preprocessing, scale=scale),
                classes=classes,
                audit=findings.doubts,
                splitting=splitting_keys(config),
            )
            rows = ((key, item.name, item.split, int(item.label), item.group) for item, key in keys.items())
            write_csv(folder / "samples.csv", ("key", "source", "split", "label", "group"), rows)
            write_csv(folder / "left_out.csv", ("source", "reason"), findings.left_out)
            write_whole(
                folder / "audit.html", audit_page(dataset, found, items, scan, findings, auc, aucs).encode()
            )
            lease.renew()
            dataset = publish(dataset, out)
    for name, split in dataset.splits.items():
        counts = ", ".join(
            f"{count} {LABEL_NAMES[Label(at)]}" for at, count in enumerate(split.labels) if count
        )
        print(f"{name:<12}{split.samples:>8}  {counts}")
    print(f"Packed {len(items)} {findings.noun} into {out}. Look at {out / 'audit.html'} before training.")
    return dataset


def _read(
    found: list[Item], config: PackConfig, scan: Scan, findings: Findings
) -> tuple[list[Item], Scale | None, MaskEncoding | None]:
    """Facts about each case, then the plan for the set, then what had to wait for it. Bad items are gone."""
    pictured = [item for item in found if item.image is not None]
    shape = decide_shape(pictured, config.size, findings)
    with parallel(pictured, config.workers) as mapper:
        scan_images(pictured, shape, mapper, scan, findings)
        _match_masks([item for item in pictured if item in scan.facts], scan, config, findings)
        found = findings.settle_problems(found, config.skip_bad)
        pictured = [item for item in found if item.image is not None]
        deep = {item: own for item in pictured if (own := scan.facts[item].brightness)}
        scale = decide_scale(list(deep.values()), len(pictured) - len(deep), config.intensity, findings)
        for item, pixels in zip(
            deep, mapper(partial(load_scaled, scale, shape), list(deep), "Scaling"), strict=True
        ):
            scan.pixels[item] = pixels
        masks = (
            _load_masks(found, shape, config, mapper, scan, findings) if config.task == "segment" else None
        )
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
    items: list[Item], shape: list[int], config: PackConfig, mapper: Mapper, scan: Scan, findings: Findings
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
    masks, foreground = mapper(partial(load_mask, encodings, shape), items, "Reading masks"), 0.0
    for item, (mask, truth) in zip(items, masks, strict=True):
        scan.masks[item], scan.truths[item] = mask, truth
        item.label = Label.P if (mask == Label.P).any() else Label.NOT_P
        item.labels = [int((own == Label.P).any()) for own in mask] if len(encodings) > 1 else []
        foreground += float((mask == Label.P).mean()) / len(items)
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


def _samples(
    keys: dict[Item, str], split: str, scan: Scan, channels: int, with_rows: bool = False
) -> Iterator[Sample]:
    for item, key in keys.items():
        if item.split == split:
            mask, truth = (scan.masks[item], scan.truths[item].tobytes()) if item.masks else (None, None)
            image = None if item.image is None else with_channels(scan.pixels[item], channels)
            row, labels = item.row if with_rows else None, item.labels if len(item.labels) > 1 else ()
            yield Sample(key, image, item.label, item.group, mask, row, truth, labels)


def _keys(items: list[Item]) -> dict[Item, str]:
    ordered = sorted(items, key=lambda item: SPLITS.index(str(item.split)))
    return {item: f"s{number:08d}" for number, item in enumerate(ordered)}


def _write(
    folder: UPath,
    items: list[Item],
    scan: Scan,
    channels: int,
    config: PackConfig,
    encoding: RowEncoding | None,
    volumes: PackedVolumes | None,
) -> tuple[Dataset, dict[Item, str]]:
    keys = _keys([items[place] for place in np.random.default_rng(config.seed).permutation(len(items))])
    splits = {
        split: volumes.samples(keys, split)
        if volumes
        else _samples(keys, split, scan, channels, bool(encoding))
        for split in SPLITS
    }
    questions = config.questions if len(config.questions) > 1 else []
    positive = config.positive or ([] if questions else config.questions)
    dataset = write_dataset(
        folder,
        config.task,
        positive,
        splits,
        encoding=encoding,
        with_truth=config.task == "segment",
        questions=questions,
        volumes=volumes.preprocessing if volumes else None,
    )
    return dataset, keys


def _index(
    folder: UPath,
    items: list[Item],
    scan: Scan,
    channels: int,
    config: PackConfig,
    encoding: MaskEncoding | None,
) -> tuple[Dataset, dict[Item, str]]:
    keys, statistics = _keys(items), PixelStatistics()
    for sample in _samples(keys, "train", scan, channels):
        statistics.add(sample)
    indexes = {split: index_split([item for item in items if item.split == split]) for split in SPLITS}
    dataset = write_indexes(folder, config.task, config.positive, statistics.result(), indexes)
    masks = dataclasses.asdict(encoding) if encoding else None
    return dataclasses.replace(dataset, foreign=True, mask_encoding=masks), keys
