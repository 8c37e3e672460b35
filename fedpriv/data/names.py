"""User ids and labels as people type them: when two spellings are the same thing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedpriv.data.tabular.words import MISSING, NO_NUMBER, fold, plain_number

_NOBODY = frozenset({*MISSING, *NO_NUMBER})


def spelling(value: Any) -> str:
    """A cell as text without outer spaces. A missing one is empty, and 3.0 is `3`."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float):
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value).strip()


def identity(name: str) -> str:
    """The same for names that differ only in case, spaces, invisible marks, or as `007` and `7.0` do."""
    return plain_number(fold(name).replace(" ", ""))


def distinct(values: Sequence[Any] | np.ndarray) -> tuple[list[str], np.ndarray]:
    """The spellings that occur, and which of them each value has."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        unique, codes = np.unique(values, return_inverse=True)
        return [spelling(value) for value in unique.tolist()], codes
    seen: dict[str, int] = {}
    codes = np.fromiter((seen.setdefault(spelling(v), len(seen)) for v in values), np.int64, len(values))
    return list(seen), codes


def number_users(names: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, int]:
    """A number for each row's user, −1 where it is missing; and how many spellings joined another's user.

    Two people taken for one are still protected. One person taken for two is not, so doubts are merged.
    """
    spellings, codes = distinct(names)
    identities = [identity(name) for name in spellings]
    numbers = {name: number for number, name in enumerate(sorted(set(identities) - _NOBODY))}
    of_spelling = np.array([numbers.get(name, -1) for name in identities], np.int64)
    return of_spelling[codes], int(np.count_nonzero(of_spelling >= 0)) - len(numbers)


def is_missing(name: str) -> bool:
    """For labels, which unlike user ids may well be `none` or `-`."""
    return name in ("", "?", "NA", "N/A", "NaN", "nan")
