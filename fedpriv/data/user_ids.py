"""Decides which rows belong to the same person.

Splitting one person in two would halve their protection, while merging two people weakens nobody's. So
spellings that can only be one id are merged, and a row with no id belongs to no user.
"""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.data.tabular.cells import Cells
from fedpriv.data.tabular.grid import matches
from fedpriv.data.tabular.layout import TOTAL
from fedpriv.data.tabular.words import MISSING, NO_NUMBER, counted, fold, plain_number, shown

_GROUPED = re.compile(r"([1-9]\d{0,2}([,. '])\d{3}(?:\2\d{3})*)([.,]0{1,2})?")
_WHOLE_OR_THOUSANDS = re.compile(r"\d+[.,]000")
_EXPONENT = r"\d(?:[.,]\d+)?[eE]\+\d\d"
_ROUNDED_FROM = 11
"""Spreadsheets write numbers of 12 digits or more with an exponent, and save only the digits shown."""


@dataclass(frozen=True)
class Users:
    owners: np.ndarray
    """For each row, an int64 index into `ids`, or −1 where it has no id."""
    ids: list[str]
    """Sorted, so that a user's number depends on neither the order nor the spelling of the rows."""
    notes: tuple[str, ...]


def find_users(cells: Cells, name: str, missing: Collection[str] = ()) -> Users:
    """The users in the column `name`. `missing` are further markers that mean "no id"."""
    column = cells.columns[name]
    spellings: list[str] = column.values.to_pylist()
    _refuse_rounded(cells, name, spellings)
    keys = user_keys(spellings)
    absent = {*MISSING, *NO_NUMBER, *user_keys(list(missing))}
    ids = sorted(key for key in set(keys) - absent if not TOTAL.fullmatch(key))
    number = {key: index for index, key in enumerate(ids)}
    owner = np.array([number.get(key, -1) for key in keys], dtype=np.int64)
    notes = []
    known = [(key, text) for key, text in zip(keys, spellings, strict=True) if key in number]
    if merged := _collisions(known):
        notes.append(f"Merged {counted(len(merged), 'other spelling')} of user ids, such as {merged[0]}.")
    if alike := _collisions([(_outline(key), key) for key in ids]):
        notes.append(
            f"Check column {name}: ids that differ only in punctuation, accents or zeros count as separate "
            f"users ({len(alike):,}, such as {alike[0]}). If they are one person, write them alike."
        )
    return Users(owner[column.codes], ids, tuple(notes))


def user_keys(spellings: list[str]) -> list[str]:
    """One key for each person: `Ann `, `ANN`; 7, 7.0, 007; 1234, `1,234`, 1.234e+03."""
    folded = [fold(text) for text in spellings]
    grouped = [found for text in folded if not text.isdigit() and (found := _GROUPED.fullmatch(text))]
    thousands_marks = {found[2] for found in grouped if not _WHOLE_OR_THOUSANDS.fullmatch(found[0])}
    plain = {plain_number(text) for text in folded if text.isdigit()} if grouped else set()
    ungrouped = {}
    for found in grouped:
        digits = re.sub(r"\D", "", found[1])
        if found[2] not in thousands_marks:
            require(
                not {digits, digits[:-3]} <= plain,
                f"The user id {found[0]} could be user {digits} or user {digits[:-3]}: "
                "write it as one of those.",
            )
        if found[2] in thousands_marks or digits in plain:
            ungrouped[found[0]] = digits
    return [ungrouped.get(text) or plain_number(text) for text in folded]


def _refuse_rounded(cells: Cells, name: str, spellings: list[str]) -> None:
    rounded = matches(cells.columns[name].values, _EXPONENT)
    for index in np.flatnonzero(rounded):
        mantissa, exponent = spellings[index].lower().split("e")
        rounded[index] = int(exponent) >= max(_ROUNDED_FROM, sum(map(str.isdigit, mantissa)))
    if rounded.any():
        raise InputError(
            f"{cells.first(name, rounded)} is a user id that was rounded as a number, "
            "so people cannot be told "
            "apart: export the table again with that column as text."
        )


def _outline(key: str) -> str:
    if key.isdigit():
        return key
    letters = re.sub(r"(?<!\d)0+(?=\d)", "", unicodedata.normalize("NFKD", key))
    return re.sub(r"[\W_]", "", letters)


def _collisions(pairs: list[tuple[str, str]]) -> list[str]:
    seen: dict[str, str] = {}
    return [
        f"{shown(seen[key])} and {shown(text)}" for key, text in pairs if seen.setdefault(key, text) != text
    ]
