"""Small sources and packs for the tests of the data layer."""

import csv
import io
from pathlib import Path

import numpy as np
from PIL import Image

from pnpscale.config.pack import PackConfig
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.packing.pack import pack
from pnpscale.system.storage import locate


def picture(seed: int, side: int = 32) -> np.ndarray:
    """A gray texture that resembles no other seed's."""
    coarse = np.random.default_rng(seed).integers(30, 225, (16, 16), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))


def encoded(image: np.ndarray | Image.Image, format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def write_files(root: Path, files: dict[str, np.ndarray | bytes | str]) -> str:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = encoded(content) if isinstance(content, np.ndarray) else content
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(root)


def pictures(names, first_seed: int = 0) -> dict:
    return {name: picture(seed) for seed, name in enumerate(names, first_seed)}


def two_classes(count: int = 12, prefix: str = "", first_seed: int = 0) -> dict:
    return pictures(
        (f"{prefix}{name}/{at}.png" for name in ("ill", "well") for at in range(count)), first_seed
    )


def pack_files(tmp_path: Path, files: dict, **settings):
    """The data set, and the rows of samples.csv by source."""
    source = write_files(tmp_path / "source", files)
    dataset = pack(PackConfig(**{"source": source, "out": str(tmp_path / "out"), "size": 16, **settings}))
    return dataset, rows(dataset.root / "samples.csv")


def rows(path) -> dict[str, dict[str, str]]:
    return {row["source"]: row for row in csv.DictReader(io.StringIO(path.read_bytes().decode()))}


def numbered_dataset(root, count: int, shard_bytes: int = 2**16, side: int = 8):
    """A training split whose images hold their own numbers; see `numbers`."""
    images = (np.resize(np.array(divmod(at, 256), np.uint8), (side, side, 1)) for at in range(count))
    samples = (Sample(f"s{at}", image, at % 2, at, image[..., 0] % 2) for at, image in enumerate(images))
    dataset = write_dataset(locate(root), "segment", [], {"train": samples}, shard_bytes)
    dataset.commit()
    return dataset


def numbers(images: np.ndarray) -> list[int]:
    return (images[:, 0, 0, 0].astype(int) * 256 + images[:, 0, 1, 0]).tolist()
