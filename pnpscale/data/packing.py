"""`pack` from end to end: find, read, check, split, write."""

import tempfile
from collections import Counter
from functools import partial

import numpy as np

from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import SPLITS, Dataset, Label
from pnpscale.data.duplicates import find_duplicates
from pnpscale.data.images import with_channels
from pnpscale.data.items import Findings
from pnpscale.data.masks import decide_encoding
from pnpscale.data.output import check_output, publish, staging
from pnpscale.data.scan import Spool, load_mask, parallel, scan_images
from pnpscale.data.sources import find_items
from pnpscale.data.splits import leave_out_leaks, make_splits
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.storage import locate


def pack(config: PackConfig) -> Dataset:
    out, findings = locate(config.out), Findings()
    check_output(out)
    items = find_items(config, findings)
    with tempfile.TemporaryFile() as spool:
        pixels, masks = Spool(spool), Spool(spool)
        with parallel(items, config.workers) as mapper:
            facts, thumbnails = scan_images(items, config.size, mapper, pixels, findings)
            items = findings.settle_problems(items, config.skip_bad)
            if config.task == "segment":
                encoding = decide_encoding([m for item in items for m in facts[item].masks], config, findings)
                for item, mask in zip(
                    items,
                    mapper(partial(load_mask, encoding, config.size), items, "Reading masks"),
                    strict=True,
                ):
                    masks[item] = mask
                    item.label = Label.P if (mask == Label.P).any() else Label.NOT_P
        sets, looks = find_duplicates(
            [thumbnails[item] for item in items], [facts[item].digest for item in items]
        )
        for item, a, b in zip(items, sets.tolist(), looks.tolist()):
            item.picture, item.look = a, b
        items = leave_out_leaks(items, findings)
        make_splits(items, config, findings)
        coloured = sum(facts[item].coloured for item in items)
        channels = config.channels or (3 if coloured > 0.01 * len(items) else 1)
        print(coloured, Counter(Counter(i.group for i in items).values()))
        order = np.random.default_rng(config.seed).permutation(len(items))
        members = {split: [items[at] for at in order if items[at].split == split] for split in SPLITS}
        samples = {
            split: (
                Sample(
                    f"{split}{at:08d}",
                    with_channels(pixels[item], channels),
                    item.label,
                    item.group,
                    masks[item] if item.masks else None,
                )
                for split in [split]
                for at, item in enumerate(members[split])
            )
            for split in SPLITS
        }
        with staging(out) as folder:
            dataset = publish(write_dataset(folder, config.task, config.positive, samples), out)
    print({name: split.labels for name, split in dataset.splits.items()}, channels)
    return dataset
