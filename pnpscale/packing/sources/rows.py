"""Tables whose rows are the cases, to items with their cells, images, classes, patients and splits."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pnpscale.config.pack import PackConfig
from pnpscale.data.row_encoding import RowEncoding
from pnpscale.decode.cells import read_cells
from pnpscale.decode.files import SourceFile, is_image
from pnpscale.decode.image_names import ImageFinder
from pnpscale.decode.tables import Table, column_key, read_table, tables_among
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
from pnpscale.packing.subgroups import keep_columns
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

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
    tables = [read_table(file, _expected(config)) for file in sources]
    # A contest gives its test rows without the label, and nothing can be measured on those.
    widest = max((table.columns.keys() for table in tables), key=len)
    unlabelled = {
        at
        for at, table in enumerate(tables)
        if table.columns.keys() < widest
        and len(lacking := widest - table.columns.keys()) == 1
        and (
            lacking <= {column_key(config.label_column or ""), *LABEL_COLUMNS}
            or table_split(table.name) == "test"
        )
    }
    for at in sorted(unlabelled, reverse=True):
        findings.note(f"{sources[at].name} has no labels, and was passed over. predict can answer it.")
        del sources[at], tables[at]
    if odd := [table for table in tables if table.columns.keys() != tables[0].columns.keys()]:
        differing = short_list(odd[0].columns.keys() ^ tables[0].columns.keys())
        raise UserError(
            f"{tables[0].name} and {odd[0].name} differ in the columns {differing}. Pack one table."
        )
    columns = {name: [cell for table in tables for cell in table.columns[name]] for name in tables[0].columns}
    by_name = len({table_split(table.name) for table in tables}) > 1
    each = [
        [
            Item(table.source(row), None, split=table_split(table.name) if by_name else None)
            for row in range(len(table))
        ]
        for table in tables
    ]
    items = [item for own in each for item in own]
    keep_columns(items, columns, findings)
    schema = Schema(*choose_kinds(columns, _describe(items, columns, config, findings), config, findings))
    if not schema.columns("image") and any(map(is_image, files)):
        raise UserError(f"{config.source} holds images. Say which column names them with image_column=.")
    for file, table, own in zip(sources, tables, each, strict=True):
        for item, (*_, cells, fault) in zip(
            own, read_cells([table].copy, schema.kinds, config.decimal), strict=True
        ):
            item.row = cells
            findings.problems += [(item.name, fault)] if fault else []
        for name in schema.columns("image"):
            _find_images(own, table, name, ImageFinder(file, files), schema, findings)
    return items, schema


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
    items: list[Item], columns: dict[str, list[str]], config: PackConfig, findings: Findings
) -> set[str]:
    """Give the items their split, label and patient. Returns the columns that those came from."""
    given = [column_key(name) for name in (config.label_column, config.split_column, config.group) if name]
    if unknown := [name for name in given if name not in (*columns, "none")]:
        raise UserError(f"There is no column '{unknown[0]}'. The columns are: {short_list(columns, 40)}.")
    inputs = set(map(column_key, config.text_column + config.columns + config.categorical))
    patients = [name for name in patient_columns(columns) if name not in (*inputs, *given, *LABEL_COLUMNS)]
    wanted = [
        name
        for name, cells in columns.items()
        if name in (*given, *map(column_key, config.questions))
        or (
            name not in inputs
            and (
                name in (*LABEL_COLUMNS, *SPLIT_COLUMNS, *patients)
                or (not config.label_column and len(set(cells)) <= _MOST_CLASSES)
            )
        )
    ]
    rows = [(item, {name: columns[name][at] for name in wanted}) for at, item in enumerate(items)]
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
    keys = [" ".join(repr(item.row).casefold().split()) for item in items]
    counts = Counter(keys)
    by_chance = len(counts) < len(keys) / 2
    most = 0 if by_chance else max(12, len(keys) // 10)
    numbers = numbered([key if counts[key] <= most else at for at, key in enumerate(keys)])
    for item, number in zip(items, numbers.tolist(), strict=True):
        item.duplicate_set = item.similar_set = first_number + number


def fit_encoding(
    items: list[Item], schema: Schema, config: PackConfig, findings: Findings
) -> RowEncoding | None:
    """None if the table only names images."""
    if not schema.columns("number", "category", "text"):
        return None
    training = [item.row or {} for item in items if item.split == "train"]
    encoding = RowEncoding.fit(
        [training[at] for at in np.random.default_rng(0).permutation(len(training))],
        {name: schema.kinds[name] == "number" for name in schema.columns("number", "category")},
        schema.columns("text"),
        config.text_length,
        image_column=next(iter(schema.columns("image")), None),
        id_column=schema.id_column,
        decimal=config.decimal,
    )
    if encoding.texts:
        cut = encoding.count_cut([item.row or {} for item in items])
        (findings.warn if cut > len(items) / 100 else findings.note)(
            f"Texts are read up to text_length={encoding.words} subwords, "
            f"and usually have {encoding.usual_words}. {cut:,} of {len(items):,} are cut."
        )
    return encoding
