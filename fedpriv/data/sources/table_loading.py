"""From a table's settings to clients: read, find the users, hold out, infer or apply the schema."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import DataRequest, Examples, FederatedData
from fedpriv.data.partitions import Iid
from fedpriv.data.preprocessing.encode import encode_features, encode_labels, has_label
from fedpriv.data.preprocessing.infer import Choices, infer_classes, infer_features, infer_target
from fedpriv.data.preprocessing.selection import Selection, as_list, read_files
from fedpriv.data.preprocessing.table_schema import FORMAT, Category, Label, Schema, parse_schema, read_schema
from fedpriv.data.sources.table import Table
from fedpriv.data.split import HoldOut, federate
from fedpriv.data.tabular.cells import Cells
from fedpriv.data.tabular.files import find_files
from fedpriv.data.tabular.words import category_key, column_key, counted, listed, shown
from fedpriv.data.user_ids import find_users

FEW_USERS = 20
"""With fewer, whole users are too costly to give up and too few to score on, so rows are held out."""
_INFERRED = (
    "The table's schema (columns, ranges, scales, categories and classes) was inferred from private rows "
    "without noise, and is outside the guarantee; a data.schema written from public knowledge avoids that."
)


def load(table: Table, request: DataRequest) -> FederatedData:
    schema = None if table.schema is None else read_schema(table.schema)
    test_files, notes = ([], []) if table.test_path is None else find_files(table.test_path, "data.test_path")
    files, skipped = _find(table, test_files)
    require(
        not {file.resolve() for file in files} & {file.resolve() for file in test_files},
        "data.test_path and data.path are the same file: leave data.test_path out to hold out a share of it.",
    )
    cells, selection = read_files(table, files, schema)
    notes += [*skipped, *cells.notes, *selection.notes]
    notes.append(
        f"Found {counted(len(cells), 'row')} in {listed(cells.files)}; the label is {selection.label}."
    )
    cells = _labelled(cells, selection, schema, notes)
    owners, ids = _find_owners(cells, selection, notes)
    if owners is not None and (owners < 0).any():
        cells, owners = (
            _dropping(cells, owners >= 0, "with no user id", str(selection.user), notes),
            owners[owners >= 0],
        )
    hold_out = _hold_out(table, ids, notes)

    if schema is None:
        rows = _training_rows(table, request, len(cells), owners, hold_out)
        schema = _infer(table, cells, rows, owners, selection, notes)
    x, unfit = encode_features(cells, schema)
    examples = Examples(x, encode_labels(cells, schema.label), owners, schema.label.unit)
    notes += [*_describe_features(schema), *unfit, *_describe_labels(cells, schema.label, examples.y)]
    return federate(
        examples,
        schema.task(),
        request,
        test=_read_test(table, test_files, schema, selection, ids, notes) if test_files else None,
        test_fraction=table.test_fraction,
        hold_out=hold_out,
        notes=notes,
        caveats=[_INFERRED] if schema.inferred else [],
        schema=schema.as_json(),
    )


def read(table: Table, values: dict[str, Any] | None, *, labelled: bool) -> Examples:
    own = None if table.schema is None else read_schema(table.schema)
    schema = own if values is None else parse_schema(values)
    if schema is None:
        raise InputError("A table is read by a schema here: set data.schema to the run's schema.json.")
    require(
        own is None
        or (own.features, own.label, own.encoding) == (schema.features, schema.label, schema.encoding),
        f"data.schema={table.schema} differs from the run's schema: leave it out, "
        "or use the run's schema.json.",
    )
    cells, selection = read_files(table, _find(table)[0], schema, labelled=labelled, users=False)
    notes = list(cells.notes)
    if labelled:
        cells = _labelled(cells, selection, schema, notes)
    x, unfit = encode_features(cells, schema)
    for note in (*notes, *unfit):  # They quote private cells, so they stay in this machine's log.
        logging.getLogger(__name__).warning(note)
    y = encode_labels(cells, schema.label) if labelled else np.empty(0, np.int64)
    return Examples(x, y, unit=schema.label.unit)


def read_new(
    table: Table, values: dict[str, Any], keep: str | None
) -> tuple[np.ndarray, dict[str, list[Any]]]:
    """The inputs of every row, and columns that say where each came from, with the file's column `keep`."""
    schema, key = parse_schema(values), keep and column_key(keep)
    cells, selection = read_files(table, _find(table)[0], schema, labelled=False, users=False, optional=key)
    require(selection.user == key, f"{cells.files[0]} has no column {keep}: name one that it has.")
    x, unfit = encode_features(cells, schema)
    for note in (*cells.notes, *unfit):
        logging.getLogger(__name__).warning(note)
    places: dict[str, list[Any]] = {"row": cells.rows.tolist()}
    if len(cells.files) > 1:
        places = {"file": [cells.files[index] for index in cells.file], **places}
    if key:
        places[f"{key}_kept" if key in places else key] = cells.columns[key].texts()
    return x, places


def _find(table: Table, without: Sequence[Path] = ()) -> tuple[list[Path], list[str]]:
    if not table.path:
        raise InputError("data.path is missing: give a CSV, TSV, Parquet or xlsx file, or a folder of them.")
    return find_files(table.path, without=without)


def _labelled(cells: Cells, selection: Selection, schema: Schema | None, notes: list[str]) -> Cells:
    name = str(selection.label)
    classes = (schema.label.classes or ()) if schema else ()
    kept = has_label(cells, name, numeric=name in selection.measured, classes=classes)
    return cells if kept.all() else _dropping(cells, kept, "with no label", name, notes)


def _dropping(cells: Cells, kept: np.ndarray, why: str, name: str, notes: list[str]) -> Cells:
    require(
        bool(kept.any()),
        f"Column {name} of {cells.files[0]} has no values: name another, or check data.missing.",
    )
    row = int(np.argmin(kept))
    notes.append(
        f"Dropped {counted(int((~kept).sum()), 'row')} {why}, "
        f"such as {cells.place(row)} ({shown(cells.columns[name].text(row))})."
    )
    return cells.take(kept)


def _find_owners(cells: Cells, selection: Selection, notes: list[str]) -> tuple[np.ndarray | None, list[str]]:
    if selection.user is not None:
        users = find_users(cells, selection.user, selection.markers.get(selection.user, ()))
        notes += users.notes
        if len(cells.files) > 1:
            notes.append(f"The same {selection.user} in two files is taken for one user.")
        return users.owners, users.ids
    if len(cells.files) > 1:
        notes.append(
            f"Each of the {len(cells.files):,} files is one user; data.user names a column of people instead."
        )
        return cells.file.astype(np.int64), list(cells.files)
    notes.append(
        "There is no data.user, so rows are dealt out to artificial clients, "
        "as if each were a different person."
    )
    return None, []


def _hold_out(table: Table, ids: list[str], notes: list[str]) -> HoldOut:
    if table.hold_out != "auto" or not 0 < len(ids) < FEW_USERS:
        return "rows" if table.hold_out == "rows" else "users"
    if table.test_path is None and table.test_fraction:
        notes.append(
            f"With only {counted(len(ids), 'user')}, rows of each are held out; data.hold_out changes that."
        )
    return "rows"


def _training_rows(
    table: Table, request: DataRequest, count: int, owners: np.ndarray | None, hold_out: HoldOut
) -> np.ndarray:
    """The rows that `federate` will not hold out, found by federating the row numbers into one client."""
    numbers = Examples(np.arange(count), np.zeros(count, np.int64), owners)
    clients = federate(
        numbers,
        TaskSpec("classification", (), 1),
        replace(request, population=1, partition=Iid()),
        test_fraction=table.test_fraction if table.test_path is None else 0,
        hold_out=hold_out,
    ).clients
    return np.sort(clients.block(np.zeros(1, np.int64)).rows)


def _infer(
    table: Table,
    cells: Cells,
    rows: np.ndarray,
    owners: np.ndarray | None,
    selection: Selection,
    notes: list[str],
) -> Schema:
    name, training = str(selection.label), cells.take(rows)
    markers = selection.markers.get(name, ())
    if table.threshold is not None:
        label = Label(column=name, threshold=table.threshold, missing=markers)
        require(
            len(np.unique(encode_labels(cells, label))) == 2,
            f"data.threshold={table.threshold:g} puts every row in one class: "
            f"class 1 is {label.class_names[1]}, "
            "so choose a number above the smallest value and at most the largest.",
        )
    elif table.task == "regression":
        label = infer_target(training, name, markers)
    else:  # From held-out rows too, since each must have a class to be scored.
        label = infer_classes(cells, name, markers, insist=table.task == "classification")
    choices = Choices(table.encoding, selection.categorical, selection.wanted, selection.markers)
    features, dropped = infer_features(
        training, selection.inputs, None if owners is None else owners[rows], choices
    )
    reasons = [note for note in (*selection.notes, *dropped) if note.startswith("Dropped")]
    require(
        bool(features),
        " ".join([f"{cells.files[0]} has no column left to learn from: add one.", *reasons[:5]]),
    )
    notes += dropped
    return Schema.model_validate(
        {
            "format": FORMAT,
            "source": "table",
            "inferred": True,
            "encoding": table.encoding,
            "user": selection.user,
            "names": as_list(table.names),
            "decimal": table.decimal,
            "date_order": table.date_order,
            "label": label,
            "features": features,
        }
    )


def _read_test(
    table: Table, files: list[Path], schema: Schema, training: Selection, ids: list[str], notes: list[str]
) -> Examples:
    """A test file needs no user column. With one, its users are matched to those who train."""
    settings = replace(table, label=None, columns=None, exclude=None, categorical=None, missing=None)
    cells, selection = read_files(settings, files, schema, users=False, optional=training.user)
    notes += cells.notes
    cells = _labelled(cells, selection, schema, notes)
    owners = None
    if selection.user is not None:
        users = find_users(cells, selection.user, training.markers.get(selection.user, ()))
        numbers = {key: index for index, key in enumerate(ids)}
        shared = sum(key in numbers for key in users.ids)
        if shared:
            notes.append(
                f"Check data.test_path: {shared:,} of its users also train, "
                "and their test rows are not protected."
            )
        if (users.owners >= 0).all():
            owners = np.array([numbers.setdefault(key, len(numbers)) for key in users.ids])[users.owners]
    x, unfit = encode_features(cells, schema)
    notes += [f"Test set: {note}" for note in unfit]
    return Examples(x, encode_labels(cells, schema.label), owners, schema.label.unit)


def _describe_features(schema: Schema) -> list[str]:
    groups: dict[str, list[str]] = {}
    for feature in schema.features:
        size = f" ({len(feature.categories):,})" if isinstance(feature, Category) else ""
        groups.setdefault(feature.type, []).append(feature.column + size)
    return [f"Features of type {kind}: {listed(names, 40)}." for kind, names in groups.items()]


def _describe_labels(cells: Cells, label: Label, y: np.ndarray) -> list[str]:
    if not label.class_names:
        return [
            f"The target is ({label.column} − {label.center:g}) / {label.scale:g}, "
            "and `loss` is in that unit. `rmse` is in the label's own."
        ]
    counts = np.bincount(y, minlength=len(label.class_names))
    sizes = [f"{name} ({count:,})" for name, count in zip(label.class_names, counts, strict=True)]
    notes = [f"Classes: {listed(sizes, 20)}."]
    spellings: dict[str, list[str]] = {}
    for text in cells.columns[label.column].values.to_pylist() if label.classes else ():
        spellings.setdefault(category_key(text), []).append(shown(text))
    if merged := [" = ".join(texts[:4]) for texts in spellings.values() if len(texts) > 1]:
        notes.append(f"Merged spellings of classes: {listed(merged, 5)}.")
    return notes
