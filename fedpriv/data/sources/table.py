"""`data=table`: CSV, TSV, Parquet or xlsx rows as records."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from fedpriv.core.errors import require
from fedpriv.data.preprocessing.records import Records
from fedpriv.data.preprocessing.schema import Category, Schema
from fedpriv.data.preprocessing.table_records import TableRecords
from fedpriv.data.sources.column_source import ColumnSource
from fedpriv.data.sources.table_columns import TableSettings, read_files
from fedpriv.data.tabular.files import find_files
from fedpriv.data.tabular.words import category_key, column_key, counted, listed, shown


@dataclass(frozen=True)
class Table(TableSettings, ColumnSource):
    name: ClassVar[str] = "table"
    tabular: ClassVar[bool] = True

    hold_out: Literal["auto", "users", "rows"] = "auto"  # type: ignore[assignment]

    def records(
        self, path: Path, schema: Schema | None, labelled: bool, keep: str | None = None
    ) -> TableRecords:
        """With no user column, except `keep` where the files have it."""
        files, extra = find_files(str(path))[0], self.extra_columns() if labelled else {}
        records = read_files(
            self, files, schema, labelled=labelled, users=False, optional=keep, extra=extra, rules=self.rules
        )
        return self._grouped(records)

    def training_records(self, schema: Schema | None, labelled: bool) -> TableRecords:
        test_files, notes = find_files(self.test_path, "data.test_path") if self.test_path else ([], [])
        files, skipped = find_files(str(self._path()), without=test_files)
        require(
            not {file.resolve() for file in files} & {file.resolve() for file in test_files},
            "data.test_path and data.path are the same file: leave data.test_path out to hold out a share of it.",
        )
        records = read_files(
            self, files, schema, labelled=labelled, extra=self.extra_columns(), rules=self.rules
        )
        cells, roles = records.inputs, records.roles
        notes += [*skipped, *roles.notes]
        notes.append(
            f"Found {counted(len(cells), 'row')} in {listed(cells.files)}; "
            f"the {'labels are' if roles.more_labels else 'label is'} {listed(roles.labels, 40)}."
        )
        if len(files) > 1 and roles.user is not None:
            notes.append(f"The same {roles.user} in two files is taken for one user.")
        elif len(files) > 1:
            notes.append(
                f"Each of the {len(files):,} files is one user; data.user names a column of people instead."
            )
            records = replace(records, owners=cells.file.astype(np.int64), user_ids=cells.files)
        elif roles.user is None:
            notes.append(
                "There is no data.user, so rows go to artificial clients, as if each were a different person."
            )
        return self._grouped(records.noting(*notes))

    def test_records(self, schema: Schema | None, train: Any) -> Records | None:
        """Read by the schema, so it needs no column that training dropped."""
        if not self.test_path or schema is None:
            return None
        plain = replace(self, label=None, columns=None, exclude=None, categorical=None, missing=None)
        files = find_files(self.test_path, "data.test_path")[0]
        return read_files(plain, files, schema, users=False, optional=train.roles.user, rules=self.rules)

    def local_records(self, schema: Schema, labelled: bool) -> Records:
        own = self.own_schema() or schema
        require(
            (own.features, own.label_columns, own.task_spec)
            == (schema.features, schema.label_columns, schema.task_spec),
            f"data.schema={self.schema} differs from the run's schema: leave it out, or use the run's schema.json.",
        )
        return self.records(self._path(), schema, labelled)

    def new_rows(self, schema: Schema, keep: str | None) -> tuple[Records, dict[str, list[Any]]]:
        """Every row, and columns that say where each came from, with the file's column `keep`."""
        key = keep and column_key(keep)
        records = self.records(self._path(), schema, False, key)
        cells = records.inputs
        require(records.roles.user == key, f"{cells.files[0]} has no column {keep}: name one that it has.")
        places: dict[str, list[Any]] = {"row": cells.rows.tolist()}
        if len(cells.files) > 1:
            places = {"file": [cells.files[index] for index in cells.file], **places}
        if key:
            places[f"{key}_kept" if key in places else key] = cells.columns[key].texts()
        return records, places

    def describe(self, records: Records, schema: Schema, y: np.ndarray) -> list[str]:
        groups: dict[str, list[str]] = {}
        for feature in schema.features:
            size = f" ({len(feature.categories):,})" if isinstance(feature, Category) else ""
            groups.setdefault(feature.type, []).append(feature.column + size)
        notes = [f"Features of type {kind}: {listed(names, 40)}." for kind, names in groups.items()]
        if schema.label is None:
            return [*notes, _describe_labels(schema, y)]
        if not schema.class_names:
            target = f"({schema.label.column} − {schema.label.center:g}) / {schema.label.scale:g}"
            return [
                *notes,
                f"The target is {target}, and `loss` is in that unit. `rmse` is in the label's own.",
            ]
        counts = zip(schema.class_names, np.bincount(y, minlength=len(schema.class_names)), strict=True)
        notes.append(f"Classes: {listed([f'{name} ({count:,})' for name, count in counts], 20)}.")
        spellings: dict[str, list[str]] = {}
        for text in records.spelt("label")[0] if schema.label.classes else ():
            spellings.setdefault(category_key(text), []).append(shown(text))
        if merged := [" = ".join(texts[:4]) for texts in spellings.values() if len(texts) > 1]:
            notes.append(f"Merged spellings of classes: {listed(merged, 5)}.")
        return notes

    def _grouped(self, records: TableRecords) -> TableRecords:
        if self.unit is None or not (column := records.roles.extra.get(column_key(self.unit))):
            return records
        return replace(records.grouped_by(self.unit), group_name=column)

    def _path(self) -> Path:
        require(
            bool(self.path),
            "data.path is missing: give a CSV, TSV, Parquet or xlsx file, or a folder of them.",
        )
        return Path(str(self.path))


def _describe_labels(schema: Schema, y: np.ndarray) -> str:
    labels = schema.labels
    if schema.task == "survival":
        return (
            f"The event is {labels[0].column} ({int(y[:, 0].sum()):,} seen), and its time {labels[1].column}."
        )
    if schema.task == "multi_label":
        counts = (f"{label.column} ({int(count):,})" for label, count in zip(labels, y.sum(0), strict=True))
        return f"Labels, and the rows that have each: {listed(list(counts), 20)}."
    targets = [f"({label.column} − {label.center:g}) / {label.scale:g}" for label in labels]
    return f"The targets are {listed(targets, 20)}, and `loss` and `rmse` are in those units."
