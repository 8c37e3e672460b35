"""Asks for the task where the labels leave it open, and refuses labels that are not of the task that was given."""

from typing import Any

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.data.preprocessing.infer import InferenceOptions
from fedpriv.data.preprocessing.records import Records
from fedpriv.data.preprocessing.targets import check_masks, fitting_cells, flag_numbers, label_rows

_SLIPS = 0.1
"""Up to this share of a label's values may not fit. Their records are dropped and counted."""
_ORDER = "Under data.task=survival the event (1, or 0 if censored) comes first, and its time second."


def check_task(records: Records, options: InferenceOptions) -> None:
    """For records that have no schema yet. It only refuses: the task never follows from private labels here."""
    task = options.task
    if not isinstance(records.inputs, list | np.ndarray):
        return _check_columns(records, options) if task in ("multi_label", "survival") else None
    if task in ("segmentation", "reconstruction"):
        require(
            isinstance(records.inputs, np.ndarray),
            f"data.task={task} needs arrays or images, and these are texts.",
        )
    if task in ("multi_label", "survival", "segmentation"):
        require(records.labels is not None, f"data.task={task} needs labels: set data.label.")
    if task == "segmentation":
        check_masks(records, records.inputs.shape[1:])  # type: ignore[union-attr]
    elif task in ("multi_label", "survival"):
        rows = label_rows(records, task, len(records.classes) or None)
        misfits = 1 - fitting_cells(rows, task).mean(axis=0)
        remedy = _ORDER if task == "survival" else "Each must be 0 or 1."
        require(
            misfits.max() <= _SLIPS,
            f"{misfits.max():.0%} of the values of label {misfits.argmax() + 1} do not fit data.task={task}. {remedy}",
        )
    elif task == "auto" and records.labels is not None and records.labels.ndim > 1:
        _ask(records, records.labels)
    return None


def _ask(records: Records, labels: np.ndarray) -> None:
    """Rows of numbers are a regression, unless they look like something else."""
    numbers = labels.dtype.kind in "biuf"
    shape = list(labels.shape[1:])
    if numbers and labels.ndim > 2 and np.array_equal(labels, labels.astype(np.int64)):
        found = f"whole numbers of shape {shape}. Set data.task=segmentation if they are masks"
    elif not numbers or (flags := np.isin(labels, (0, 1)).all(axis=0)).all():
        found = f"{shape[0]} values. Set data.task=multi_label if each says whether a label applies"
        found += " (for one class a record, give class numbers, not one-hot rows)"
        found += ", data.task=survival for an event and its time" * (not numbers)
    elif shape == [2] and flags.any() and (labels >= 0).all():
        found = "a flag and a number. Set data.task=survival if they are an event and then its time"
    else:
        return
    raise InputError(f"Each record's label is {found}, or data.task=regression to predict them as numbers.")


def _check_columns(records: Any, options: InferenceOptions) -> None:
    from fedpriv.data.tabular.parsers import parse_numbers

    survival = options.task == "survival"
    for place, name in enumerate(records.roles.labels):
        column, is_time = records.inputs.columns[name], survival and place == 1
        if is_time or options.threshold is not None:
            numbers = parse_numbers(column.values, options.decimal or "point")
            wrong = np.isnan(numbers) | (is_time & (numbers < 0))
            needs = (
                "a length of time, as a number from 0 up."
                if is_time
                else "a number, as data.threshold needs."
            )
        else:
            wrong = np.isnan(flag_numbers(column.values.to_pylist()))
            needs = (
                "0 or 1, no or yes, false or true: recode it, set data.threshold to the least number that means "
                "yes, or list its two classes in a data.schema."
            )
        if column.counts()[wrong].sum() > _SLIPS * len(records):
            raise InputError(f"{records.inputs.first(name, wrong)} is not {needs}{f' {_ORDER}' * survival}")
