"""`data=table`: its settings."""

import codecs
from dataclasses import dataclass
from typing import Any

from fedpriv.core.checks import fraction
from fedpriv.core.errors import InputError, one_of, require
from fedpriv.data.base import DataRequest, Examples, FederatedData

Name = str | int
"""A column: its name, or its position from 1."""
Names = Name | list[Name] | None
Marker = str | int | float
Markers = Marker | list[Marker]


@dataclass(frozen=True)
class Table:
    """CSV, TSV, Parquet or xlsx rows as examples. `conf/data/table.yaml` explains each field."""

    path: str | None = None
    label: Name | None = None
    user: Name | None = None
    schema: str | None = None
    task: str = "auto"
    threshold: float | None = None
    columns: Names = None
    exclude: Names = None
    categorical: Names = None
    missing: Markers | dict[str, Markers] | None = None
    encoding: str = "onehot"
    test_path: str | None = None
    test_fraction: float = 0.2
    hold_out: str = "auto"
    names: Names = None
    header: bool | None = None
    sheet: Name | None = None
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    charset: str | None = None

    def __post_init__(self) -> None:
        one_of("data.task", self.task, ("auto", "classification", "regression"))
        one_of("data.encoding", self.encoding, ("onehot", "ids"))
        one_of("data.hold_out", self.hold_out, ("auto", "users", "rows"))
        one_of("data.decimal", self.decimal, ("point", "comma"))
        one_of("data.date_order", self.date_order, ("day_first", "month_first"))
        fraction("data.test_fraction", self.test_fraction, zero=True)
        require(
            self.threshold is None or self.task != "regression",
            "data.threshold makes two classes of a number, and data.task=regression does not: remove one.",
        )
        mark = self.separator or ""
        if len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n':
            one_of("data.separator", self.separator, ("comma", "semicolon", "tab", "pipe", "space"))
        try:
            codecs.lookup(self.charset or "utf-8")
        except LookupError:
            raise InputError(f"data.charset={self.charset} is not known: try cp1252 or utf-16.") from None

    def load(self, request: DataRequest) -> FederatedData:
        from fedpriv.data.sources.table_loading import load

        return load(self, request)

    def read(self, schema: dict[str, Any] | None, *, labelled: bool = True) -> Examples:
        """With `labelled`, rows that have no label are left out. Without it, every row is an example."""
        from fedpriv.data.sources.table_loading import read

        return read(self, schema, labelled=labelled)
