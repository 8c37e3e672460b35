"""Reads the files at a path, and keeps the columns that the settings or the schema ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedpriv.core.errors import InputError, require
from fedpriv.data.preprocessing.identifiers import named_like_identifier
from fedpriv.data.preprocessing.table_schema import Feature, Measure, Schema
from fedpriv.data.sources.table import Table
from fedpriv.data.tabular import limits
from fedpriv.data.tabular.cells import Cells, join_cells, read_cells
from fedpriv.data.tabular.cleaning import Conventions, blank_markers, settle
from fedpriv.data.tabular.words import column_key, listed


@dataclass(frozen=True)
class Selection:
    """The job of each column that is read."""

    label: str | None
    user: str | None
    inputs: tuple[str, ...]
    measured: tuple[str, ...]
    """The columns, label included, that may hold numbers or dates."""
    markers: Mapping[str, tuple[str, ...]]
    categorical: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def needed(self) -> list[str]:
        return [name for name in (self.label, self.user, *self.inputs) if name is not None]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def read_files(
    table: Table,
    files: Sequence[Path],
    schema: Schema | None,
    *,
    labelled: bool = True,
    users: bool = True,
    optional: str | None = None,
) -> tuple[Cells, Selection]:
    """The first file shows what the settings mean; the others must have the same columns.

    With a schema and without `users`, no user column is read, except `optional` where the files have it.
    """
    named = [table.label, table.user, *as_list(table.columns), *as_list(table.categorical)]
    expected = [name for name in named if name is not None]
    if schema is not None:
        expected += [schema.label.column, *schema.inputs]
    given = Conventions(table.decimal, table.date_order)
    usual = Conventions(schema.decimal, schema.date_order) if schema else Conventions()
    parts: list[Cells] = []
    rows = 0
    for file in files:
        cells = read_cells(
            file,
            names=as_list(table.names) or (schema.names if schema else ()),
            header=table.header,
            expected=expected,
            separator=table.separator,
            charset=table.charset,
            sheet=None if table.sheet is None else str(table.sheet),
        )
        if not parts and schema is None:
            selection = _from_settings(table, cells, len(files))
        elif not parts and schema is not None:
            selection = _with_settings(from_schema(schema, labelled=labelled), table, schema, cells, users)
            if optional in cells.columns:
                selection = replace(selection, user=optional)
        cells = prepare(cells, selection, given, usual, warn=schema is None)
        rows += len(cells)
        limits.check_shape(f"With {file.name}, the data", rows, len(cells.columns))
        parts.append(cells)
    return join_cells(parts), selection


def prepare(
    cells: Cells, selection: Selection, given: Conventions, usual: Conventions, *, warn: bool = False
) -> Cells:
    """One file's needed columns, with every cell settled."""
    lacking = [name for name in selection.needed if name not in cells.columns]
    require(
        not lacking,
        f"{cells.files[0]} has no column {listed(lacking)} (it has {listed(list(cells.columns))}): "
        "add or rename it, or leave it out with data.exclude or in the schema.",
    )
    known = {*selection.needed, *selection.ignored}
    extra = [name for name in cells.columns if warn and name not in known]
    notes = (f"{cells.files[0]}: dropped {listed(extra)}, which the first file lacks.",) if extra else ()
    columns = {name: cells.columns[name] for name in selection.needed}
    cells = replace(cells, columns=columns, notes=cells.notes + notes)
    markers = {name: marks for name, marks in selection.markers.items() if name != selection.user}
    return settle(blank_markers(cells, markers), selection.measured, given, usual)


def from_schema(schema: Schema, *, labelled: bool) -> Selection:
    label = schema.label
    measured = [feature.column for feature in schema.features if _holds_numbers(feature)]
    measured += [label.column] if labelled and label.classes is None else []
    markers = {feature.column: feature.missing for feature in schema.features} | {label.column: label.missing}
    return Selection(label.column if labelled else None, None, tuple(schema.inputs), tuple(measured), markers)


def _holds_numbers(feature: Feature) -> bool:
    """Categories from 1000 up count too, since a file may write them as 1,000."""
    return isinstance(feature, Measure) or any(
        len(text) > 3 and text.isdigit() for text in feature.categories
    )


def _found(cells: Cells, value: Any, setting: str) -> list[str]:
    return list(dict.fromkeys(cells.find(name, setting) for name in as_list(value)))


def _markers(table: Table, cells: Cells, inputs: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """A number given for all columns marks features only: 0 or 999 may well be a label or a user's id."""
    if isinstance(table.missing, Mapping):
        return {
            cells.find(int(name) if str(name).isdigit() else name, "data.missing"): tuple(
                map(str, as_list(marks))
            )
            for name, marks in table.missing.items()
        }
    marks = as_list(table.missing)
    words = tuple(mark for mark in marks if isinstance(mark, str))
    return {name: tuple(map(str, marks)) if name in inputs else words for name in cells.columns}


def _from_settings(table: Table, cells: Cells, files: int) -> Selection:
    if table.label is None:
        raise InputError(
            f"data.label is missing: name the column to predict, from {listed(list(cells.columns), 40)}."
        )
    label = cells.find(table.label, "data.label")
    user = None if table.user is None else cells.find(table.user, "data.user")
    require(label != user, f"data.label and data.user are both {label}: name two different columns.")
    chosen = _found(cells, table.columns, "data.columns")
    categorical = _found(cells, table.categorical, "data.categorical")
    excluded = _found(cells, table.exclude, "data.exclude")
    for name, role in ((label, "label"), (user, "user id")):
        require(
            name not in chosen,
            f"Column {name} is the {role}, so it cannot be a feature: remove it from data.columns.",
        )
    others = [name for name in cells.columns if name not in (label, user)]
    inputs = [
        name for name in others if name not in excluded and (not chosen or name in chosen + categorical)
    ]
    notes = []
    if left_out := [name for name in others if name not in inputs]:
        notes.append(f"Dropped columns, as data.columns or data.exclude asks: {listed(left_out, 40)}.")
    for name in filter(named_like_identifier, list(inputs)):
        if name in chosen + categorical:
            notes.append(f"Kept column {name} as asked, though it is named like an identifier.")
        else:
            inputs.remove(name)
            notes.append(f"Dropped column {name}: it is named like an identifier. data.categorical keeps it.")
        column = cells.columns[name]
        if user is None and files == 1 and len(column.values) < 0.9 * len(cells):
            notes.append(
                f"Check column {name}: its values repeat. If they stand for people, set data.user={name}."
            )
    measured = [name for name in inputs if name not in categorical]
    measured += [label] if table.task == "regression" or table.threshold is not None else []
    return Selection(
        label,
        user,
        tuple(inputs),
        tuple(measured),
        _markers(table, cells, inputs),
        tuple(categorical),
        tuple(chosen + categorical),
        tuple(others),
        tuple(notes),
    )


def _with_settings(
    selection: Selection, table: Table, schema: Schema, cells: Cells, users: bool
) -> Selection:
    """A schema decides. A setting that says otherwise is refused rather than ignored."""

    def keys(value: Any) -> set[str]:
        names = as_list(value)
        return {
            cells.find(name, "A setting") if isinstance(name, int) else column_key(name) for name in names
        }

    label, inputs = schema.label, set(schema.inputs)
    measures = {feature.column for feature in schema.features if isinstance(feature, Measure)}
    agreements = {
        "label": selection.label is None or keys(table.label) <= {label.column},
        "threshold": table.threshold in (None, label.threshold),
        "task": table.task in ("auto", schema.task().kind),
        "encoding": table.encoding in ("onehot", schema.encoding),
        "columns": table.columns is None or inputs <= keys(table.columns) | keys(table.categorical),
        "exclude": not inputs & keys(table.exclude),
        "categorical": not measures & keys(table.categorical),
    }
    for key, agrees in agreements.items():
        require(agrees, f"data.{key} disagrees with the schema: leave it out, or change the schema.")
    own = _markers(table, cells, schema.inputs)
    markers = {name: (*selection.markers.get(name, ()), *own.get(name, ())) for name in cells.columns}
    user = None
    if users and (named := schema.user if table.user is None else table.user) is not None:
        user = cells.find(named, "The schema's user" if table.user is None else "data.user")
        require(user not in selection.needed, f"Column {user} is the user id: take it out of the schema.")
    selection = replace(selection, user=user, markers=markers)
    unused = [name for name in cells.columns if name not in selection.needed]
    notes = (f"Dropped columns that the schema does not list: {listed(unused, 40)}.",) if unused else ()
    return replace(selection, notes=notes)
