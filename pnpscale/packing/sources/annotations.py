"""Classes, splits and patients from rows of named cells: a table's, or a WebDataset sample's fields."""

from collections import defaultdict

from pnpscale.config.pack import PackConfig
from pnpscale.decode.cells import MISSING
from pnpscale.decode.labels import label_key
from pnpscale.decode.numbers import readings
from pnpscale.decode.tables import column_key
from pnpscale.packing.classes import BLANK, assign_labels, classes_in_cells, parts_of
from pnpscale.packing.items import Findings, Item, split_named
from pnpscale.packing.questions import from_classes, from_columns
from pnpscale.packing.sources.label_tables import SPLIT_COLUMNS
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError

Rows = list[tuple[Item, dict[str, str]]]

LABEL_COLUMNS = ("label", "labels", "class", "cls", "target")


def labels_from_rows(items: list[Item], rows: Rows, config: PackConfig, findings: Findings) -> set[str]:
    """Returns the columns that it used."""
    asked = set(map(column_key, config.questions))
    if asked and asked <= {key for _, row in rows for key in row} and not config.label_column:
        from_columns(items, rows, config, findings)
        return asked
    column = _classes_from_rows(items, rows, config, findings)
    labels_from_classes(items, config, findings)
    return {column}


def labels_from_classes(items: list[Item], config: PackConfig, findings: Findings) -> None:
    (from_classes if config.questions else assign_labels)(items, config, findings)


def _classes_from_rows(items: list[Item], rows: Rows, config: PackConfig, findings: Findings) -> str:
    column = _label_column(rows, config)
    findings.note(f"Labels come from the column '{column}'.")
    values, listed = _values(rows, column), {item for item, _ in rows}
    several = sum(len(found) > 1 for found in values.values())
    distinct = {key for found in values.values() for key in found}
    # Raters who disagree give grades or two classes. Findings have names, and many cases have several.
    if config.any_row or (
        several > max(len(values) / 10, 2) and len(distinct) > 2 and not any(map(readings, distinct))
    ):
        findings.note(f"{several} cases have several rows. Each row is taken for one finding.")
        cells = {item: "|".join(found.values()) for item, found in values.items()}
    else:
        cells = _cells(values, column, findings, " If each is a finding, add any_row=true")
    classes = {} if config.questions else classes_in_cells(set(cells.values()), config)
    for item in items:
        if item in cells:
            item.category = classes.get(cells[item], cells[item])
        elif config.blank and item in listed:
            item.category = BLANK
        else:
            advice = "; blank= says what an empty cell means" * (item in listed)
            findings.problems.append((item.name, f"it has no label in the column '{column}'{advice}"))
    return column


def splits_from_rows(rows: Rows, config: PackConfig, findings: Findings) -> str:
    if config.split_column:
        column = _existing(rows, "split_column", config.split_column)
    else:
        named = (key for key in SPLIT_COLUMNS if any(split_named(row.get(key, "")) for _, row in rows))
        if not (column := next(named, "")):
            return ""
    findings.note(f"Splits come from the column '{column}'.")
    for item, cell in _cells(_values(rows, column), column, findings).items():
        item.split = split_named(cell)
        if not item.split:
            findings.problems.append(
                (item.name, f"its split '{cell}' is not train, val, calibration or test")
            )
    return column


def patients_from_rows(rows: Rows, column: str, findings: Findings) -> None:
    cells = _cells(_values(rows, column), column, findings)
    for item, cell in cells.items():
        item.patient = label_key(cell)
    findings.note(
        f"Each of the {len({item.patient for item in cells})} values of '{column}' stays in one split."
    )
    if missing := {item.name for item, _ in rows if item not in cells}:
        findings.doubt(
            f"{len(missing)} cases have no '{column}', so each counts as a patient of its own.",
            f"They are {short_list(missing)}.",
        )


def _label_column(rows: Rows, config: PackConfig) -> str:
    if config.label_column:
        return _existing(rows, "label_column", config.label_column)
    columns = [key for key in _columns(rows) if key not in (*SPLIT_COLUMNS, column_key(config.group or ""))]
    if usual := [key for key in LABEL_COLUMNS if key in columns]:
        columns = usual
    wanted = set(map(label_key, config.positive or config.questions))
    fitting = [
        key
        for key in columns
        if wanted <= {part for cell in {row.get(key, "") for _, row in rows} for part in parts_of(cell)}
    ]
    if (
        not fitting
        and (unknown := [name for name in config.questions if column_key(name) not in _columns(rows)])
        and len(unknown) < len(config.questions)
    ):
        raise UserError(
            f"questions={unknown[0]} is not one of the columns, which are: {short_list(_columns(rows), 60)}."
        )
    if not columns:
        raise UserError("The label table has the images' names, but no column with their labels.")
    if len(fitting or columns) != 1:
        raise UserError(
            f"Say which column holds the labels with label_column=: {short_list(fitting or columns, 30)}."
        )
    return (fitting or columns)[0]


def _columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(key for _, row in rows for key, cell in row.items() if cell))


def _existing(rows: Rows, setting: str, name: str) -> str:
    if column_key(name) not in (columns := _columns(rows)):
        raise UserError(
            f"{setting}={name} is not one of the columns, which are: {short_list(columns, 30) or 'none'}."
        )
    return column_key(name)


def _values(rows: Rows, column: str) -> dict[Item, dict[str, str]]:
    values: dict[Item, dict[str, str]] = defaultdict(dict)
    for item, row in rows:
        if (key := label_key(row.get(column, ""))) not in MISSING:
            values[item][key] = row[column]
    return values


def _cells(
    values: dict[Item, dict[str, str]], column: str, findings: Findings, advice: str = ""
) -> dict[Item, str]:
    """Each item's one value. Rows that disagree are a problem."""
    for item, found in values.items():
        if len(found) > 1:
            findings.problems.append(
                (item.name, f"its rows disagree on '{column}': {short_list(found.values())}.{advice}")
            )
    return {item: min(found.values()) for item, found in values.items()}
