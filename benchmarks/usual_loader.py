"""The usual input pipeline: webdataset, Pillow, and torchvision's transforms on one sample at a time."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import webdataset
from PIL import Image
from torchvision.transforms import v2

from pnpscale.config.train import AugmentConfig


def write_shard(shard: Path, images: Iterable[bytes], size: int | None, mode: str) -> None:
    """Given a size, the images are resized beforehand, which is this pipeline's best case."""
    with webdataset.TarWriter(str(shard)) as writer:
        for number, content in enumerate(images):
            if size:
                smaller = io.BytesIO()
                Image.open(io.BytesIO(content)).convert(mode).resize((size, size)).save(
                    smaller, "JPEG", quality=90
                )
                content = smaller.getvalue()
            writer.write({"__key__": str(number), "jpg": content, "cls": number % 2})


def endless_batches(shard: Path, size: int, mode: str, batch_size: int) -> Any:
    """Of uint8 images and labels, with the augmentation that pnpscale has by default."""
    augment = AugmentConfig()
    transform = v2.Compose(
        [
            v2.Resize((size, size)),
            v2.RandomAffine(
                augment.rotation, (augment.shift,) * 2, (1 / (1 + augment.zoom), 1 + augment.zoom)
            ),
            v2.ColorJitter(brightness=augment.intensity, contrast=augment.intensity),
            v2.PILToTensor(),
        ]
    )
    samples = webdataset.WebDataset(
        str(shard), resampled=True, shardshuffle=False, nodesplitter=None
    ).shuffle(1000)
    pairs = samples.decode(f"pil{mode.lower()}").to_tuple("jpg", "cls").map_tuple(transform, int)
    return pairs.batched(batch_size, partial=False)
