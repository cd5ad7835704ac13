"""Tables that label images. The images' names show the separator, header and id column."""

import posixpath
import re
from dataclasses import dataclass

from pnpscale.data.dataset import SPLITS
from pnpscale.decode.files import SourceFile, fold, without_suffix
from pnpscale.decode.image_names import ImageNames
from pnpscale.decode.tables import column_key, read_rows, text_of
from pnpscale.packing.items import Findings, Item, split_named
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data_split")
_ID_HEADING = re.compile(r"file|path|image|img|name|(?<![a-z])id$")


@dataclass(frozen=True)
class LabelTable:
    name: str
    id_column: str
    rows: list[tuple[Item, dict[str, str]]]  # cells by `column_key`
    strays: list[str]  # ids of images that are not in the source
    problems: list[tuple[str, str]]


def read_label_table(
    file: SourceFile,
    names: ImageNames[Item],
    folders: dict[str, list[Item]],
    id_column: str | None,
    split_column: str | None,
) -> LabelTable:
    """A row names an image or, if none does, a folder of images."""
    rows, inside = list(read_rows(file, names.find, "\t;,| ")[0]), {}
    if not any(names.find(cell) for row in rows[:2000] for cell in row):
        inside = {Item(name, None, split=own[0].split): own for name, own in folders.items()}
        names = ImageNames({folder.name: folder for folder in inside})
        rows = list(read_rows(file, names.find, "\t;,| ")[0])
    width = max(map(len, rows), default=0)
    lines = [row + [""] * (width - len(row)) for row in rows]
    column = _id_column(file.name, lines, names, id_column)
    header, body = _divide(lines, column, names)
    if repeated := {key for key in header if header.count(key) > 1}:
        raise UserError(f"{file.name} has several columns named {short_list(repeated)}. Rename them.")
    table = LabelTable(file.name, header[column], [], [], [])
    for cells in body:
        if not (text := cells[column]) or column_key(text) == header[column]:
            continue
        row = dict(zip(header, cells, strict=False))
        keys = [column_key(split_column)] if split_column else SPLIT_COLUMNS
        split = split_named(next((row[key] for key in keys if key in row), "")) or table_split(file.name)
        found = _narrow(names.find(text), text, split, file.name)
        if not found:
            table.strays.append(text)
        elif len(found) > 1:
            reason = f"'{text}' could be any of {short_list(item.name for item in found)}; give its path"
            table.problems.append((file.name, reason))
        elif any(cells[len(header) :]):
            table.problems.append((found[0].name, f"its row in {file.name} has more cells than the header"))
        else:
            table.rows.extend((item, row) for item in inside.get(found[0], found))
    return table


def splits_from_lists(files: list[SourceFile], items: list[Item], findings: Findings) -> None:
    """From text files such as `test_list.txt`, each line of which begins with an image's name."""
    lists = [
        file for file in files if file.name.lower().endswith((".txt", ".lst")) and table_split(file.name)
    ]
    names = ImageNames({item.name: item for item in items if lists})
    for file in sorted(lists, key=lambda file: SPLITS.index(table_split(file.name) or "")):
        lines = [line for line in map(str.strip, text_of(file).splitlines()) if line]
        found = [names.find(line) or names.find(re.split(r"[\s,;]", line)[0]) for line in lines]
        if listed := [own[0] for own in found if len(own) == 1]:
            findings.note(f"{file.name} puts {len(listed)} images in the split {table_split(file.name)}.")
        for item in listed:
            item.split = table_split(file.name)


def table_split(name: str) -> str | None:
    return split_named(posixpath.basename(name))


def _id_column(name: str, lines: list[list[str]], names: ImageNames[Item], wanted: str | None) -> int:
    columns = list(zip(*lines, strict=True))
    hits = [sum(bool(names.find(cell)) for cell in set(column)) for column in columns]
    if not any(hits):
        raise UserError(f"No column of {name} names the images. Its cells should hold their file names.")
    headings = [[column_key(cell) for cell in column[:20] if not names.find(cell)] for column in columns]
    if wanted:
        best = [at for at, found in enumerate(hits) if found and column_key(wanted) in headings[at]]
        if not best:
            raise UserError(f"id_column={wanted} is not a column of {name} that names the images.")
        return best[0]
    # A running number can match as many images as their ids do.
    best = [at for at, found in enumerate(hits) if found >= 0.5 * max(hits)]
    best = [at for at in best if any(map(_ID_HEADING.search, headings[at]))] or best
    best = [at for at in best if hits[at] == max(hits[other] for other in best)]
    found = [[set(names.find(cell)) for cell in columns[at]] for at in best]
    if any(a and b and not a & b for other in found[1:] for a, b in zip(found[0], other, strict=True)):
        raise UserError(f"Several columns of {name} could name the images. Choose one with id_column=.")
    return max(best, key=lambda at: sum(map(len, columns[at])))  # a path says more than a bare name


def _divide(
    lines: list[list[str]], column: int, names: ImageNames[Item]
) -> tuple[list[str], list[list[str]]]:
    """The header and the rows below it. Titles may precede it, and rows of absent images may follow it."""
    first = next(at for at, cells in enumerate(lines) if names.find(cells[column]))
    values = [set(cells) - {""} for cells in zip(*lines[first:], strict=True)]

    def is_heading(cells: list[str]) -> bool:
        text = cells[column]
        is_id = without_suffix(text) != text or re.search(r"\d", text)
        return (
            bool(text)
            and not is_id
            and sum(map(bool, cells)) > 1
            and not any(
                cell in later for cell, later in zip(cells, values, strict=True) if text not in values[column]
            )
        )

    above = [at for at in range(first) if is_heading(lines[at])]
    if not above:
        return [str(at + 1) for at in range(len(lines[0]))], lines
    at = max(
        above, key=lambda at: (bool(_ID_HEADING.search(fold(lines[at][column]))), sum(map(bool, lines[at])))
    )
    width = max(place for place, cell in enumerate(lines[at]) if cell) + 1
    header = [column_key(cell) or str(place + 1) for place, cell in enumerate(lines[at][:width])]
    return header, lines[at + 1 :]


def _narrow(found: list[Item], text: str, split: str | None, table: str) -> list[Item]:
    """Among images with one id, prefer that of the row's split, beside the table, and with its suffix."""
    folder = posixpath.dirname(table) + "/"
    for fits in (
        lambda item: split and item.split == split,
        lambda item: item.name.startswith(folder),
        lambda item: item.name.endswith(text),
    ):
        if len(found) > 1:
            found = list(filter(fits, found)) or found
    return found
