"""Recognises columns that name a row or a person. A model would only memorise them."""

import re

import numpy as np

from fedpriv.data.tabular.grid import Column, matches
from fedpriv.data.tabular.libraries import pc

_NAMES = re.compile(
    r"(.*[_.])?(ids?|uuid|guid|uid|ssn|mrn|iban|identifier)"
    r"|(id|unnamed:)[_.].*|row_?(names?|num(ber)?|no)?|index|index_level_\d+|#"
    r"|(user|customer|client|patient|person|member|account|student|subject|device|session|order|record|row)"
    r"_?(id|no|nr|num|number|name)|(item|product|movie|transaction|employee|household|case)id"
    r"|((first|last|full|given|family)_?)?name|surname|(e_?mail|ip|street|home)_?address"
    r"|(tele)?phone_?(no|number)|passport(_?(no|number))?"
)
_FEWEST = 12
"""Fewer values than this may all differ by chance."""


def named_like_identifier(name: str) -> bool:
    return _NAMES.fullmatch(name) is not None


def number_identifier(numbers: np.ndarray, owners: np.ndarray | None) -> str | None:
    """Why these numbers (NaN where missing) look like identifiers, if they do."""
    present = ~np.isnan(numbers)
    numbers = numbers[present]
    if len(numbers) < _FEWEST or np.any(numbers != np.floor(numbers)):
        return None
    distinct = np.unique(numbers)
    dense = distinct[-1] - distinct[0] < 2 * len(distinct)
    long = distinct[0] >= 1e7 and int(np.log10(distinct[0])) >= int(np.log10(distinct[-1])) - 1
    if len(distinct) >= 0.99 * len(numbers) and (dense or long or np.all(np.diff(numbers) >= 0)):
        return "a different whole number in every row, like an id"
    if owners is not None and (dense or long) and _one_for_each_user(numbers, owners[present], len(distinct)):
        return "a different whole number for each user, like an id"
    return None


def text_identifier(
    column: Column, present: np.ndarray, distinct: int, owners: np.ndarray | None
) -> str | None:
    """Why a column of text looks like identifiers, if it does. `present` flags its real values."""
    counts = column.counts() * present
    rows = counts.sum()
    if counts[matches(column.values, r".*\S@\S+\.\S.*")].sum() > rows / 2:
        return "e-mail addresses"
    if distinct < _FEWEST:
        return None
    spaces = np.asarray(pc.count_substring(column.values, " "))
    if distinct > rows / 10 and np.average(spaces, weights=counts) >= 5:
        return "free text"
    if distinct > rows / 2:
        return "different text in most rows, like an id or a name"
    kept = present[column.codes]
    if owners is not None and _one_for_each_user(column.codes[kept], owners[kept], distinct):
        return "different text for each user, like an id or a name"
    return None


def _one_for_each_user(values: np.ndarray, owners: np.ndarray, distinct: int) -> bool:
    users = np.count_nonzero(np.bincount(owners))
    if distinct < max(_FEWEST, 0.8 * users):
        return False
    theirs = np.zeros(owners.max() + 1, values.dtype)
    theirs[owners] = values
    return bool(np.mean(theirs[owners] == values) > 0.9)
