"""WebDataset shards that another program wrote: read once and indexed where they lie."""

import itertools
import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import numpy as np

from pnpscale.data.dataset import INDEX, Shard
from pnpscale.data.writer import webdataset
from pnpscale.decode.files import IMAGE_SUFFIXES, SourceFile, is_litter
from pnpscale.decode.tables import column_key
from pnpscale.packing.items import Findings, Item, split_named
from pnpscale.packing.sources.mask_pairs import is_mask_word
from pnpscale.system.errors import UserError

_TEXT_FIELDS = ("cls", "cls2", "class", "label", "txt", "json")  # no other member is ever parsed
_LONGEST_TEXT = 2**20


def read_shards(
    shards: list[SourceFile], mask_name: str | None, findings: Findings
) -> list[tuple[Item, dict[str, str]]]:
    """Each sample with its text fields, in the order in which they lie."""
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda shard: list(_samples(shard, mask_name, findings)), shards)
        return [sample for samples in found for sample in samples]


def index_split(items: list[Item]) -> tuple[list[Shard], np.ndarray]:
    """`items` are in the order in which they lie."""
    shards: list[Shard] = []
    rows = []
    for path, members in itertools.groupby(items, lambda item: _file(item).path):
        for item in members:
            assert item.record
            start = item.record[0]
            spans = [((file.offset or 0) - start, file.size) for file in (_file(item), *item.masks)]
            rows.append((len(shards), item.record, *[*spans, (0, 0)][:2], item.label, item.group))
        shards.append(Shard(str(path), path.stat().st_size))
    return shards, np.array(rows, INDEX)


def _file(item: Item) -> SourceFile:
    assert isinstance(item.image, SourceFile)
    return item.image


def _samples(
    shard: SourceFile, mask_name: str | None, findings: Findings
) -> Iterator[tuple[Item, dict[str, str]]]:
    if shard.member is not None or not shard.name.lower().endswith(".tar"):
        raise UserError(f"{shard.name} is compressed, so it cannot be read by offset. Unpack it first.")
    split = next(filter(None, map(split_named, reversed(shard.name.split("/")))), None)
    with shard.path.open("rb") as file:
        for key, members in _grouped(shard.name, _members(shard.name, file)):
            pictures = {
                field: SourceFile(
                    f"{shard.name}/{member.name}",
                    shard.location,
                    member.size,
                    None,
                    member.offset_data,
                    shard.version,
                )
                for field, member in members.items()
                if f".{field}".endswith((*IMAGE_SUFFIXES, ".npy"))
            }
            masks = [pictures.pop(field) for field in list(pictures) if is_mask_word(field, mask_name)]
            if len(pictures) != 1 or len(masks) > 1:
                reason = f"a sample needs one image and at most one mask, and has {', '.join(members)}"
                dots = ". A key ends at the first dot of a name, so take other dots out" * any(
                    "." in each for each in members
                )
                findings.problems.append((f"{shard.name}/{key}", reason + dots))
                continue
            (image,) = pictures.values()
            start = min(member.offset for member in members.values())
            end = max(member.offset_data + member.size for member in members.values())
            file.seek(start)
            record = file.read(end - start + -end % tarfile.BLOCKSIZE)
            item = Item(
                image.name, image, masks, split=split, record=(start, len(record), zlib.crc32(record))
            )
            texts = {
                field.rpartition(".")[2]: record[member.offset_data - start :][: member.size]
                for field, member in members.items()
                if field.rpartition(".")[2] in _TEXT_FIELDS and member.size <= _LONGEST_TEXT
            }
            try:
                yield item, _row(texts)
            except ValueError as error:
                findings.problems.append((item.name, f"its text fields cannot be read: {error}"))


def _members(name: str, file: IO[bytes]) -> list[tarfile.TarInfo]:
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            members = [
                member for member in tar if member.isreg() and not is_litter(posixpath.normpath(member.name))
            ]
            # tarfile takes a cut between members, or a damaged header, for the end.
            file.seek(tar.offset)
            if file.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it does not end as a tar does")
    except tarfile.TarError as error:
        raise UserError(f"Shard {name} is cut short, damaged or compressed: {error}.") from None
    return members


def _grouped(name: str, members: list[tarfile.TarInfo]) -> Iterator[tuple[str, dict[str, tarfile.TarInfo]]]:
    group_by_keys = webdataset().tariterators.group_by_keys

    try:
        for sample in group_by_keys({"fname": each.name, "data": each, "__url__": name} for each in members):
            yield (
                sample["__key__"],
                {field: each for field, each in sample.items() if not field.startswith("__")},
            )
    except ValueError as error:
        raise UserError(f"Shard {name} repeats a member: {error.args[0].partition(':')[0]}.") from None


def _row(texts: Mapping[str, bytes]) -> dict[str, str]:
    fields = json.loads(texts.get("json", b"{}"))
    fields = fields if isinstance(fields, dict) else {"json": fields}
    row = {
        column_key(key): str(value) for key, value in fields.items() if isinstance(value, str | int | float)
    }
    return row | {field: text.decode().strip() for field, text in texts.items() if field != "json"}
