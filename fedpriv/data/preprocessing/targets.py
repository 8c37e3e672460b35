"""Targets that are more than one label: several labels or numbers, an event and its time, or a mask."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.core.task import NO_TARGET
from fedpriv.data.files import check_size
from fedpriv.data.preprocessing.records import Records
from fedpriv.data.preprocessing.schema import Schema
from fedpriv.data.tabular.words import category_key

_FLAGS = dict.fromkeys(("0", "no", "n", "false", "f"), 0.0) | dict.fromkeys(
    ("1", "yes", "y", "true", "t"), 1.0
)
_ROW_FORMS = {
    "multi_label": "a row of 0 and 1 for each record, one for each label",
    "survival": "two labels for each record: the event (1, or 0 if censored) and then its time",
}


def is_compound(schema: Schema) -> bool:
    return bool(schema.labels) or schema.task in ("multi_label", "survival", "segmentation")


def compound_targets(records: Records, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """The targets, and a mask of the records whose labels all fit the schema. Each is judged by itself."""
    if schema.task == "segmentation":
        y = _masks(records, schema)
        return y, np.asarray((y != NO_TARGET).any(axis=tuple(range(1, y.ndim))))
    if schema.labels:
        numbers = records.labels_by(schema)
    else:
        numbers = label_rows(records, str(schema.task), schema.task_spec.outputs)
    with np.errstate(over="ignore"):
        y = numbers.astype(np.float32)
    return y, np.asarray(fitting_cells(y, str(schema.task)).all(axis=1))


def fitting_cells(y: np.ndarray, task: str) -> np.ndarray:
    flags = len(y.T) if task == "multi_label" else int(task == "survival")
    fits = np.isfinite(y) & ((y >= 0) | (task == "regression"))
    fits[:, :flags] &= np.isin(y[:, :flags], (0, 1))
    return np.asarray(fits)


def flag_numbers(spellings: Sequence[str], classes: Sequence[str] | None = None) -> np.ndarray:
    """0 or 1 for each spelling of no or yes, or of the two `classes`; otherwise NaN."""
    known = {category_key(name): float(number) for number, name in enumerate(classes)} if classes else _FLAGS
    return np.array([known.get(category_key(text), math.nan) for text in spellings], np.float64)


def label_rows(records: Records, task: str, outputs: int | None = None) -> np.ndarray:
    """float64 [n, labels], from records that are no table's."""
    labels = np.asarray(records.labels)
    width = 2 if task == "survival" else outputs
    require(
        labels.ndim == 2 and width in (None, labels.shape[1]),
        f"data.task={task} needs {_ROW_FORMS[task]}{f' ({width})' * bool(outputs and task != 'survival')}, and the "
        f"labels have shape {list(labels.shape)}: correct data.label or data.task.",
    )
    if labels.dtype.kind in "biuf":
        return labels.astype(np.float64)
    numbers = records.numbers_or_nan()
    words = np.isnan(numbers)
    numbers[words] = flag_numbers([str(word) for word in labels[words]])
    return numbers


def declared_labels(
    names: Sequence[str], task: str, threshold: float | None, markers: Mapping[str, Sequence[str]]
) -> list[dict[str, Any]]:
    """A table's `labels` as far as the settings give them, which is all but a regression's centres and scales."""
    entries: list[dict[str, Any]] = [
        {"column": name, "missing": tuple(markers.get(name, ())), "threshold": threshold} for name in names
    ]
    if task == "survival":
        entries[1] |= {"threshold": None, "scale": 1.0}
    return entries


def with_channels(x: np.ndarray, positions: tuple[int, ...]) -> np.ndarray:
    """Inputs whose masks have the shape `positions`, with one axis of channels first."""
    if x.shape[2:] == positions:
        return x
    if x.shape[1:] == positions:
        return x[:, None]
    return np.moveaxis(x, -1, 1) if x.shape[1:-1] == positions else x


def mask_values(records: Records) -> np.ndarray:
    """The distinct values that can be classes. A negative one marks a position that is not scored."""
    values = np.unique(np.asarray(records.labels)).astype(np.float64)
    require(
        bool((values == values.round()).all()),
        "A mask holds a whole number for each position's class, and these have fractions: round them.",
    )
    return values[values >= 0].astype(np.int64)


def check_masks(records: Records, shape: tuple[int, ...]) -> np.ndarray:
    masks = np.asarray(records.labels)
    if masks.dtype.kind not in "biuf" or masks.ndim < 2 or masks.shape[1:] != shape[1:]:
        raise InputError(
            "data.task=segmentation needs a mask with a class number for each position of an input. The inputs "
            f"have shape {list(shape)} and the labels {list(masks.shape[1:])}: correct data.label or data.task."
        )
    return masks


def _masks(records: Records, schema: Schema) -> np.ndarray:
    """A value that is none of the classes is not scored."""
    masks = check_masks(records, schema.input_shape)
    check_size(8 * masks.size)
    y = np.full(masks.shape, NO_TARGET, np.int64)
    for number, name in enumerate(schema.classes):
        y[masks == int(name)] = number
    return y
