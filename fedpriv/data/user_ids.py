"""The one rule for which records belong to the same user, whatever their source.

Splitting one person in two would halve their protection, while merging two people weakens nobody's. So
spellings that can only be one id are merged, and a record with no id belongs to no user.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.data.tabular.words import (
    MISSING,
    NO_NUMBER,
    TOTAL,
    compact_key,
    counted,
    fold,
    plain_number,
    shown,
)

UserRule = Callable[[list[str]], list[str]]
"""Gives each spelling of an id the key of its user, or "" where it names nobody."""

_NOBODY = frozenset({*MISSING, *NO_NUMBER})
_GROUPED = re.compile(r"([1-9]\d{0,2}([,. '])\d{3}(?:\2\d{3})*)([.,]0{1,2})?")
_WHOLE_OR_THOUSANDS = re.compile(r"\d+[.,]000")
_EXPONENT = re.compile(r"(\d(?:[.,]\d+)?)e\+(\d\d)")
_ROUNDED_FROM = 11
"""Spreadsheets write numbers of 12 digits or more with an exponent, and save only the digits shown."""


@dataclass(frozen=True)
class Users:
    owners: np.ndarray
    """For each record, an int64 index into `ids`, or −1 where it has no id."""
    ids: list[str]
    """Sorted, so that a user's number depends on neither the order nor the spelling of the rows."""
    notes: tuple[str, ...]


def user_keys(spellings: list[str]) -> list[str]:
    """One key for each person: `Ann Lee`, `ANNLEE`; 7, 7.0, 007; 1234, `1,234`, 1.234e+03.

    Each depends on its own spelling alone. So `7,000` is always user 7000, and `7.000` is always user 7.
    """
    return without_spaces([_ungrouped(fold(text)) for text in spellings])


def _ungrouped(text: str) -> str:
    if text.isdigit():
        return text
    _refuse_rounded(text)
    if (found := _GROUPED.fullmatch(text)) and not re.fullmatch(r"\d+\.000", text):
        return re.sub(r"\D", "", found[1])
    return "" if TOTAL.fullmatch(text) else text


def _refuse_rounded(text: str) -> None:
    number = _EXPONENT.fullmatch(text)
    if number and int(number[2]) >= max(_ROUNDED_FROM, sum(map(str.isdigit, number[1]))):
        raise InputError(
            f"The user id {text.upper()} was rounded as a number, so people cannot be told apart: "
            "export the data again with the ids as text."
        )


def released_user_keys(spellings: list[str]) -> list[str]:
    """`user_keys` under version 1 of the rules."""
    return without_spaces(without_number_formats(spellings))


def find_users(spellings: list[str], codes: np.ndarray, rule: UserRule = user_keys) -> Users:
    """The users of records whose ids are `spellings[codes]`."""
    keys = rule(spellings)
    ids = sorted(set(keys) - {""})
    number = {key: index for index, key in enumerate(ids)}
    notes = []
    if merged := _collisions([(key, text) for key, text in zip(keys, spellings, strict=True) if key]):
        notes.append(f"Merged {counted(len(merged), 'other spelling')} of user ids, such as {merged[0]}.")
    if alike := _collisions([(_outline(key), key) for key in ids]):
        notes.append(
            "Check the user ids: those that differ only in punctuation, accents or zeros count as separate "
            f"users ({len(alike):,}, such as {alike[0]}). If they are one person, write them alike."
        )
    return Users(np.array([number.get(key, -1) for key in keys], np.int64)[codes], ids, tuple(notes))


def without_spaces(spellings: list[str]) -> list[str]:
    return ["" if key in _NOBODY else key for key in map(compact_key, spellings)]


def without_number_formats(spellings: list[str]) -> list[str]:
    """For version 1 of the rules: the other ids decide what `7.000` is, and it is refused if they do not."""
    folded = [fold(text) for text in spellings]
    for text in folded:
        _refuse_rounded(text)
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
    keys = (ungrouped.get(text) or plain_number(text) for text in folded)
    return ["" if key in _NOBODY or TOTAL.fullmatch(key) else key for key in keys]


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
