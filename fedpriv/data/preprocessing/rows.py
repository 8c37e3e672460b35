"""A run's preprocessing for rows that are already in Python."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedpriv.core.errors import one_of, require


def encode_rows(
    schema: Mapping[str, Any], rows: Any, *, decimal: str | None = None, date_order: str | None = None
) -> np.ndarray:
    """A model's inputs, one for each row.

    `schema` is the content of a run's `schema.json`. `rows` is a pandas frame, an Arrow table, a list of
    mappings, or a mapping of columns. `decimal` and `date_order` settle text like "1,234" and "01/02/2024".
    Unknown categories and the like are logged as warnings.
    """
    from fedpriv.data.preprocessing.encode import encode_features
    from fedpriv.data.preprocessing.selection import from_schema, prepare
    from fedpriv.data.preprocessing.table_schema import parse_schema
    from fedpriv.data.tabular.cells import Cells
    from fedpriv.data.tabular.cleaning import Conventions
    from fedpriv.data.tabular.typed import python_columns

    one_of("decimal", decimal, ("point", "comma"))
    one_of("date_order", date_order, ("day_first", "month_first"))
    parsed = parse_schema(schema)
    columns = python_columns(rows)
    lengths = {len(column.codes) for column in columns.values()}
    require(len(lengths) <= 1, "The columns differ in length: give each a value for every row.")
    count = max(lengths, default=0)
    if count == 0:
        return np.zeros((0, *parsed.task().input_shape), np.int64 if parsed.encoding == "ids" else np.float32)
    cells = Cells(columns, ("The input",), np.zeros(count, np.int32), np.arange(1, count + 1), separator=",")
    given, usual = Conventions(decimal, date_order), Conventions(parsed.decimal, parsed.date_order)
    x, notes = encode_features(prepare(cells, from_schema(parsed, labelled=False), given, usual), parsed)
    for note in notes:
        logging.getLogger(__name__).warning(note)
    return x


def decode_predictions(schema: Mapping[str, Any], outputs: Any) -> np.ndarray:
    """A model's outputs [n, outputs] as the names of classes, or as numbers in the label's own unit."""
    from fedpriv.data.preprocessing.table_schema import parse_schema

    parsed, values = parse_schema(schema), np.asarray(outputs)
    label, width = parsed.label, parsed.task().outputs
    require(
        values.ndim == 2 and values.shape[1] == width, f"Outputs of shape {values.shape}: give [n, {width}]."
    )
    if label.scale is not None:
        return np.asarray(values[:, 0].astype(np.float64) * label.scale + label.center)
    return np.asarray(np.array(label.class_names)[values.argmax(axis=1)])
