"""The identity and the label key of each record of a file, from that record (or its group) alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedpriv.data.identity import combined, copy_numbers, digests, row_digests
from fedpriv.data.partitions import Pool
from fedpriv.data.placement import Units, grouped, within_users
from fedpriv.data.preprocessing.records import Records
from fedpriv.data.tabular.words import category_key, natural_order

_BINS_IN_AN_OCTAVE = 4


def contents(records: Records) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each record's meaning, and a number that is equal only for records written exactly alike."""
    inputs = records.inputs
    if isinstance(inputs, list | np.ndarray):
        content = digests(inputs) if isinstance(inputs, list) else row_digests(inputs)
        if records.labels is not None and records.labels.ndim > 1:
            rows = records.labels
            words = rows.dtype.kind in "OUS"
            content = combined(content, digests(map(repr, rows.tolist())) if words else row_digests(rows))
        elif records.labels is not None:
            spellings, codes = records.spelt("label")
            content = combined(content, digests(spellings)[codes])
        exact = content
    else:
        content, exact = _table_contents(records)
    if records.groups is not None:
        content, exact = combined(content, records.groups), combined(exact, records.groups)
    owners, ids = records.owners, records.user_ids
    return within_users(content, owners, ids), within_users(exact, owners, ids)


def units_of(
    records: Records, *, regression: bool, threshold: float | None, classes: Sequence[str] = ()
) -> Units:
    """Copies of a record are numbered, which spreads them out; one more copy leaves the others as they were."""
    content, exact = contents(records)
    spellings, codes = [""], np.zeros(len(records), np.int64)
    if records.has("label") and (records.labels is None or records.labels.ndim == 1):
        spellings, codes = records.spelt("label")
    keys = [label_key(text, regression, threshold) for text in spellings]
    public = ["0", "1"] if threshold is not None else [label_key(name, False, None) for name in classes]
    pool = pool_of(combined(content, copy_numbers(exact)), keys, codes, public)
    if records.groups is not None:
        pool = grouped(pool, records.groups, records.groups.astype(np.uint64))
    return Units(pool, records.owners, records.user_ids)


def pool_of(identities: np.ndarray, keys: Sequence[str], codes: np.ndarray, classes: Sequence[str]) -> Pool:
    """Record i has the label `keys[codes[i]]`. `classes` are the keys that are public, if any."""
    names = list(dict.fromkeys([*classes, *sorted(keys, key=natural_order)]))
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers[key] for key in keys], np.int64)[codes]
    return Pool(identities, labels, names, len(set(classes)))


def label_key(spelling: str, regression: bool, threshold: float | None) -> str:
    """What a partition skews by: the class, the side of a threshold, or a fixed logarithmic bin of a target."""
    key = category_key(spelling)
    try:
        number = float(key)
    except ValueError:
        return key
    if threshold is not None:
        return str(int(number >= threshold))
    if not number or not math.isfinite(number) or (number.is_integer() and not regression):
        return key
    return f"{math.copysign(2, number):g}^{math.floor(_BINS_IN_AN_OCTAVE * math.log2(abs(number)))}"


def _table_contents(records: Any) -> tuple[np.ndarray, np.ndarray]:
    """The order of the columns does not count, nor how a number, a date or a missing value is written."""
    from fedpriv.data.tabular.cleaning import absent
    from fedpriv.data.tabular.dates import read_dates
    from fedpriv.data.tabular.numbers import read_numbers

    content, exact = np.zeros(len(records), np.uint64), np.zeros(len(records), np.uint64)
    for name in (*records.roles.labels, *records.roles.inputs):
        column = records.inputs.columns[name]
        numbers = read_numbers(column.values)
        others = np.isnan(numbers) & ~absent(column.values, numeric=True)
        numbers[others] = read_dates(column.values.filter(others))
        words = others & np.isnan(numbers)
        cells = np.nan_to_num(numbers + 0.0, nan=np.inf).view(np.uint64)
        cells[words] = digests(map(category_key, column.values.filter(words).to_pylist()))
        content += combined(digests([name]), cells)[column.codes]
        exact = combined(exact, column.codes)
    return content, exact
