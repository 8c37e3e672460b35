"""Reads each cell from itself and a stated convention alone, so that no row changes how another is read."""

import numpy as np

from fedpriv.data.tabular.dates import ORDERS, read_dates
from fedpriv.data.tabular.grid import matches
from fedpriv.data.tabular.libraries import pa
from fedpriv.data.tabular.numbers import AMBIGUOUS, read_numbers, settle_numbers


def parse_numbers(values: pa.Array, decimal: str | None) -> np.ndarray:
    """A float64 for each text; NaN where it is no finite number.

    `decimal` (`point` or `comma`) decides only texts with two readings, such as 1,234. With `None`, 1.234 is a
    little over one, and 1,234 is NaN.
    """
    numbers = read_numbers(values)
    if (ambiguous := matches(values, AMBIGUOUS) & ~np.isnan(numbers)).any():
        texts = values.filter(ambiguous)
        settled = read_numbers(settle_numbers(texts, np.ones(len(texts), bool), decimal or "point"))
        numbers[ambiguous] = settled if decimal else np.where(matches(texts, ".*,.*"), np.nan, settled)
    return numbers


def parse_dates(values: pa.Array, order: str | None) -> np.ndarray:
    """Days since 1970 for each text; NaN where it is no date in `order` (`day_first` or `month_first`).

    With `None`, a date counts if it has one reading only.
    """
    if order:
        return read_dates(values, order)
    day_first, month_first = (read_dates(values, order) for order in ORDERS)
    return np.where(np.abs(day_first - month_first) > 0, np.nan, np.fmax(day_first, month_first))


def unambiguous(values: pa.Array, decimal: str) -> dict[int, str]:
    """By index, the texts that have two readings as a number, written so that they have one."""
    ambiguous = matches(values, AMBIGUOUS)
    texts = settle_numbers(values, ambiguous, decimal).filter(ambiguous).to_pylist()
    return dict(zip(np.flatnonzero(ambiguous).tolist(), texts, strict=True))
