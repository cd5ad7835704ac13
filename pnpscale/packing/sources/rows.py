"""Tables whose rows are the cases, to items with their cells, images, classes, patients and splits."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pnpscale.config.pack import PackConfig
from pnpscale.data.identity import digest
from pnpscale.data.row_encoding import RowEncoding
from pnpscale.decode.cells import Cells, read_cells
from pnpscale.decode.files import SourceFile, is_image
from pnpscale.decode.image_names import ImageFinder
from pnpscale.decode.tables import Table, blocks_on_disk, column_key, tables_among
from pnpscale.packing.column_kinds import choose_kinds
from pnpscale.packing.duplicates import numbered
from pnpscale.packing.items import Findings, Item
from pnpscale.packing.patients import patient_columns
from pnpscale.packing.sources.annotations import (
    LABEL_COLUMNS,
    labels_from_rows,
    patients_from_rows,
    splits_from_rows,
)
from pnpscale.packing.sources.images import named_tables
from pnpscale.packing.sources.label_tables import SPLIT_COLUMNS, table_split
from pnpscale.packing.subgroups import keep_cells, subgroup_columns
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.spool import DiskList, Loaded

_MOST_CLASSES = 20  # of a column that could be the label without being named


@dataclass(frozen=True)
class Schema:
    kinds: dict[str, str]  # by column: number, category, text or image
    id_column: str | None

    def columns(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]


def case_tables(files: list[SourceFile], config: PackConfig) -> list[SourceFile]:
    """The tables whose rows are the cases. Beside images a table only labels them, by default."""
    named = config.text_column or config.image_column or config.columns or config.categorical
    if named and config.labels not in ([], ["none"]):
        return [table for name in config.labels for table in named_tables(name, files)]
    tables = tables_among(files)
    if named and not tables:
        raise UserError(
            f"Columns were named, but {config.source} is no CSV, Excel or Parquet file, and holds none."
        )
    others = any(
        is_image(file) or file.name.lower().endswith((".tar", ".tar.gz", ".tgz", ".npz")) for file in files
    )
    return tables if named or not others else []


def find_rows(
    sources: list[SourceFile], files: list[SourceFile], config: PackConfig, findings: Findings
) -> tuple[list[Item], Schema]:
    if config.task == "segment":
        raise UserError("task=segment takes images and masks, not the rows of a table.")
    findings.noun = "rows"
    tables = _labelled({file: blocks_on_disk(file, _expected(config)) for file in sources}, config, findings)
    blocks = [block for own in tables.values() for block in own]
    columns = Loaded(blocks[0].columns, lambda name: [cell for own in blocks for cell in own.columns[name]])
    splits = {file: table_split(file.name) for file in tables}
    by_name = len(set(splits.values())) > 1
    each = {
        file: [
            [
                Item(block.source(row), None, split=splits[file] if by_name else None)
                for row in range(len(block))
            ]
            for block in own
        ]
        for file, own in tables.items()
    }
    items = [item for of_file in each.values() for own in of_file for item in own]
    findings.columns = subgroup_columns(columns)
    schema = Schema(*choose_kinds(columns, _describe(items, columns, config, findings), config, findings))
    if not schema.columns("image") and any(map(is_image, files)):
        raise UserError(f"{config.source} holds images. Say which column names them with image_column=.")
    rows = DiskList[Cells]()
    for file, own in tables.items():
        read = read_cells(own.copy, schema.kinds, config.decimal)
        finder = ImageFinder(file, files)
        for block, members in zip(own, each[file], strict=True):
            keep_cells(members, block.columns, findings)
            for item, (*_, cells, fault) in zip(members, read, strict=False):
                item.rows, item.row_number = rows, rows.add(cells)
                findings.problems += [(item.name, fault)] if fault else []
            for name in schema.columns("image"):
                _find_images(members, block, name, finder, schema, findings)
    return items, schema


def _labelled(
    tables: dict[SourceFile, list[Table]], config: PackConfig, findings: Findings
) -> dict[SourceFile, list[Table]]:
    """A contest gives its test rows without the label, and nothing can be measured on those."""
    names = {file: set(blocks[0].columns) for file, blocks in tables.items()}
    widest, labels = max(names.values(), key=len), {column_key(config.label_column or ""), *LABEL_COLUMNS}
    for file, own in list(names.items()):
        lacks_one = own < widest and len(widest - own) == 1
        if lacks_one and (widest - own <= labels or table_split(file.name) == "test"):
            findings.note(f"{file.name} has no labels, and was passed over. predict can answer it.")
            del names[file]
    first, *others = names
    if odd := [file for file in others if names[file] != names[first]]:
        differing = short_list(names[odd[0]] ^ names[first])
        raise UserError(f"{first.name} and {odd[0].name} differ in the columns {differing}. Pack one table.")
    return {file: tables[file] for file in names}


def _expected(config: PackConfig) -> set[str]:
    names = [
        config.label_column,
        config.image_column,
        config.id_column,
        *config.text_column,
        *config.columns,
        *config.questions,
    ]
    return {column_key(name) for name in names if name} | set(() if config.label_column else LABEL_COLUMNS)


def _describe(
    items: list[Item], columns: Mapping[str, Sequence[str]], config: PackConfig, findings: Findings
) -> set[str]:
    """Give the items their split, label and patient. Returns the columns that those came from."""
    given = [column_key(name) for name in (config.label_column, config.split_column, config.group) if name]
    if unknown := [name for name in given if name not in (*columns, "none")]:
        raise UserError(f"There is no column '{unknown[0]}'. The columns are: {short_list(columns, 40)}.")
    inputs = set(map(column_key, config.text_column + config.columns + config.categorical))
    patients = [name for name in patient_columns(columns) if name not in (*inputs, *given, *LABEL_COLUMNS)]
    named = {*given, *map(column_key, config.questions)}
    usual = {*LABEL_COLUMNS, *SPLIT_COLUMNS, *patients}
    has_label = any(name in columns for name in set(LABEL_COLUMNS) - inputs - named)
    searched = not config.label_column and (config.questions or not has_label)
    rows = [(item, dict[str, str]()) for item in items]
    for name, cells in columns.items():
        could_serve = name in usual or (searched and len(set(cells)) <= _MOST_CLASSES)
        if name in named or (could_serve and name not in inputs):
            for (_, row), cell in zip(rows, cells, strict=True):
                row[name] = sys.intern(cell)
    taken = {splits_from_rows(rows, config, findings)}
    if config.labels != ["none"] and (
        config.positive or config.questions or config.label_column or set(LABEL_COLUMNS) & set(columns)
    ):
        taken |= (used := labels_from_rows(items, rows, config, findings))
        repeated = [name for name in used if name in map(column_key, set(columns[name]))]
        if repeated and not config.label_column:
            raise UserError(
                f"The first row has the label '{repeated[0]}', so it is no header. Add a row of names."
            )
    else:
        taken |= {*LABEL_COLUMNS, *given}
        findings.note("There are no labels, so the rows are packed as unlabelled.")
    if grouping := [column_key(config.group)] if config.group else patients:
        if config.group != "none":
            patients_from_rows(rows, grouping[0], findings)
        if others := [name for name in patients if name != grouping[0]]:
            findings.note(f"The values of {short_list(others)} repeat like ids, so they are no inputs.")
        taken |= {*grouping, *patients}
    for item in items if config.resplit else ():
        item.split = None
    return taken


def _find_images(
    items: list[Item], table: Table, column: str, finder: ImageFinder, schema: Schema, findings: Findings
) -> None:
    for item, cell in zip(items, table.columns[column], strict=True):
        item.image, fault = finder.find(cell)
        if fault or (item.image is None and len(schema.kinds) == 1):
            findings.problems.append((item.name, fault or "it names no image"))


def mark_repeats(items: list[Item], first_number: int) -> None:
    """Rows without an image are duplicates if their inputs are equal, unless few kinds of row exist."""
    keys = [digest(" ".join(repr(item.row).casefold().split()).encode()) for item in items]
    counts = Counter(keys)
    by_chance = len(counts) < len(keys) / 2
    most = 0 if by_chance else max(12, len(keys) // 10)
    numbers = numbered(key if counts[key] <= most else item for item, key in zip(items, keys, strict=True))
    for item, number in zip(items, numbers.tolist(), strict=True):
        item.duplicate_set = item.similar_set = first_number + number


def fit_encoding(
    items: list[Item], schema: Schema, config: PackConfig, findings: Findings
) -> RowEncoding | None:
    """None if the table only names images."""
    if not schema.columns("number", "category", "text"):
        return None
    training = [item for item in items if item.split == "train"]
    encoding = RowEncoding.fit(
        (training[at].row or {} for at in np.random.default_rng(0).permutation(len(training))),
        {name: schema.kinds[name] == "number" for name in schema.columns("number", "category")},
        schema.columns("text"),
        config.text_length,
        image_column=next(iter(schema.columns("image")), None),
        id_column=schema.id_column,
        decimal=config.decimal,
    )
    if encoding.texts:
        cut = encoding.count_cut(item.row or {} for item in items)
        (findings.warn if cut > len(items) / 100 else findings.note)(
            f"Texts are read up to text_length={encoding.words} subwords, "
            f"and usually have {encoding.usual_words}. {cut:,} of {len(items):,} are cut."
        )
    return encoding
