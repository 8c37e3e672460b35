"""Step one of three: records as a file holds them, with their users. Then `infer`, then `encode`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal, Self

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.core.task import TaskKind
from fedpriv.data.preprocessing.hashing import bucket
from fedpriv.data.preprocessing.schema import Schema
from fedpriv.data.tabular.words import column_key, counted
from fedpriv.data.user_ids import UserRule, find_users, user_keys

RecordField = Literal["label", "user"]
_NO_LABEL = ("", "?", "NA", "N/A", "NaN", "nan")
"""Unlike a user id, a label may well be `none` or `-`."""


@dataclass(frozen=True)
class Records:
    inputs: Any
    """Numbers of shape [n, ...], n texts, or in `TableRecords` the cells of n rows."""
    labels: np.ndarray | None = None
    users: np.ndarray | None = None
    """As spelt in the file."""
    notes: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """The label set, where the data's publisher declares it."""
    scale: tuple[float, float] | None = None
    """A mean and standard deviation that follow from the file format, as those of pixels do."""
    unwanted_users: tuple[str, ...] = ()
    ids_from_table: bool = False
    owners: np.ndarray | None = None
    """For each record, its user's index in `user_ids`. `with_users` fills in both."""
    user_ids: Sequence[str] = ()
    groups: np.ndarray | None = None
    """[n] int64: a hash of each record's value in `data.unit`. `grouped_by` fills it in."""
    group_name: str | None = None
    """That column; or `text`, where the examples cut from one text are a group."""
    extra: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further columns that are no inputs, by `column_key`."""
    task: TaskKind | None = None
    """The task, where the file's format declares it."""
    caveats: tuple[str, ...] = ()
    """What was guessed from all the records together, and so is outside the guarantee."""

    def __len__(self) -> int:
        return len(self.inputs)

    def where(self, keep: np.ndarray) -> Self:
        if keep.all():
            return self
        inputs = self.inputs
        arrays = {name: getattr(self, name) for name in ("labels", "users", "owners", "groups")}
        kept: dict[str, Any] = {name: array[keep] for name, array in arrays.items() if array is not None}
        kept["extra"] = {name: array[keep] for name, array in self.extra.items()}
        return replace(
            self, inputs=list(compress(inputs, keep)) if isinstance(inputs, list) else inputs[keep], **kept
        )

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def has(self, field: RecordField) -> bool:
        return (self.labels if field == "label" else self.users) is not None

    def spelt(self, field: RecordField) -> tuple[list[str], np.ndarray]:
        """The spellings of the labels or user ids that occur, and which of them each record has."""
        values = np.asarray(self.labels if field == "label" else self.users)
        require(
            values.ndim == 1, "Classification needs one label a record: give class numbers, not one-hot rows."
        )
        return distinct(values)

    def column(self, name: str | int) -> tuple[list[str], np.ndarray]:
        """As `spelt`, for the column that the source's `unit` or `tier_column` names."""
        require(
            column_key(name) in self.extra, f"This data has no column {name}: use a table or text that has."
        )
        return distinct(self.extra[column_key(name)])

    def grouped_by(self, name: str | int) -> Self:
        """Records with one id in the column `name` are one group. Those with none are dropped."""
        spellings, codes = self.column(name)
        numbers = np.array([bucket(key, 2**63) if key else -1 for key in user_keys(spellings)], np.int64)
        groups = numbers[codes]
        grouped = replace(self, groups=groups, group_name=column_key(name)).where(groups >= 0)
        if lacking := len(self) - len(grouped):
            return grouped.noting(
                f"Dropped {lacking:,} of {counted(len(self), 'record')} with no {name} (data.unit)."
            )
        return grouped

    def label_numbers(self) -> np.ndarray:
        try:
            return np.asarray(self.labels).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Regression needs numbers as labels ({error}): correct them or data.task."
            ) from None

    def labels_by(self, schema: Schema) -> np.ndarray:
        """As `label_numbers`, with NaN for a label that is no number."""
        return self.numbers_or_nan()

    def numbers_or_nan(self) -> np.ndarray:
        if self.labels is None or self.labels.dtype.kind not in "OUS":
            return self.label_numbers()
        return np.array([_number(label) for label in self.labels.flat]).reshape(self.labels.shape)

    def example(self, field: RecordField, among: np.ndarray) -> str:
        """For a message: the label or user id of the first record `among` these."""
        spellings, codes = self.spelt(field)
        return repr(spellings[codes[among.argmax()]])

    def faults(self) -> dict[str, np.ndarray]:
        """Masks of the records that cannot be trained on, by what is wrong with them."""
        inputs, labels, faults = self.inputs, self.labels, {}
        if isinstance(inputs, list):
            faults["no text"] = np.array([not text.strip() for text in inputs], bool)
        elif inputs.dtype.kind == "f":
            faults["a NaN or infinite input"] = ~np.isfinite(inputs).all(axis=tuple(range(1, inputs.ndim)))
        if labels is not None and labels.dtype.kind == "f":
            faults["no label"] = ~np.isfinite(labels).all(axis=tuple(range(1, labels.ndim)))
        elif labels is not None and labels.ndim == 1:
            spellings, codes = distinct(labels)
            faults["no label"] = np.array([name in _NO_LABEL for name in spellings], bool)[codes]
        return faults

    def dropping(self, dropped: np.ndarray, why: str, field: RecordField) -> Self:
        if not dropped.any():
            return self
        note = f"Dropped {np.count_nonzero(dropped):,} of {counted(len(self), 'record')} with {why}"
        return self.where(~dropped).noting(f"{note}{self._such_as(field, dropped)}.")

    def wanted(self, rule: UserRule) -> Self:
        """Without the records of unwanted users."""
        if not (self.unwanted_users and self.has("user")):
            return self
        spellings, codes = self.spelt("user")
        unwanted = set(rule(list(self.unwanted_users))) - {""}
        dropped = np.array([key in unwanted for key in rule(spellings)], bool)[codes]
        return self.dropping(dropped, "a user id that the settings leave out", "user")

    def usable(self, rule: UserRule) -> Self:
        """Without the records of unwanted users, and those that lack a text or a label, or hold NaN."""
        kept = self.wanted(rule)
        remaining = np.ones(len(kept), bool)
        for why, faulty in kept.faults().items():
            kept = kept.dropping(faulty[remaining], why, "label")
            remaining &= ~faulty
        return kept

    def with_users(self, rule: UserRule) -> Self:
        """Numbered by user, without the records that name none."""
        if not self.has("user"):
            return self
        users = find_users(*self.spelt("user"), rule)
        numbered = replace(self, owners=users.owners, user_ids=users.ids).noting(*users.notes)
        return numbered.dropping(users.owners < 0, "no user id", "user")

    def _such_as(self, field: RecordField, among: np.ndarray) -> str:
        return ""


def objects(values: Sequence[Any]) -> np.ndarray:
    """Labels or user ids as an array that converts none of them."""
    return np.fromiter(values, object, len(values))


def distinct(values: Sequence[Any] | np.ndarray) -> tuple[list[str], np.ndarray]:
    """The spellings that occur, and which of them each value has."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        unique, codes = np.unique(values, return_inverse=True)
        return [_spelling(value) for value in unique.tolist()], codes
    seen: dict[str, int] = {}
    codes = np.fromiter((seen.setdefault(_spelling(v), len(seen)) for v in values), np.int64, len(values))
    return list(seen), codes


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _spelling(value: Any) -> str:
    """Without outer spaces. A missing value is empty, and 3.0 is `3`."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float):
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value).strip()


def reshaped(x: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """Each example in the shape that `data.shape` gives, and never a bare number."""
    if shape is None:
        return x[:, None] if x.ndim == 1 else x
    require(
        min(shape, default=0) > 0 and math.prod(shape) == math.prod(x.shape[1:]),
        f"data.shape={list(shape)} does not hold an example's {math.prod(x.shape[1:]):,} values: fix it.",
    )
    return x.reshape(len(x), *shape)
