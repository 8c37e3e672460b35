"""Records as a file holds them, and how they become examples: infer a schema, then apply it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Literal

import numpy as np

from fedpriv.core.checks import between, positive
from fedpriv.core.errors import InputError, require
from fedpriv.data import names
from fedpriv.data.base import Examples
from fedpriv.data.files import check_size
from fedpriv.data.preprocessing import subwords, tokens
from fedpriv.data.preprocessing.schemas import MOST_CLASSES, Schema
from fedpriv.data.tabular.words import natural_order

Task = Literal["auto", "classification", "regression", "next_token"]
Tokens = Literal["auto", "character", "word"]


@dataclass(frozen=True)
class Records:
    inputs: np.ndarray | list[str]
    """Numbers of shape [n, ...], or n texts."""
    labels: np.ndarray | None = None
    users: np.ndarray | None = None
    """As spelt in the file."""
    notes: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """The label set, where the data's publisher declares it."""
    scale: tuple[float, float] | None = None
    """A mean and standard deviation that follow from the file format, as those of pixels do."""

    def __len__(self) -> int:
        return len(self.inputs)

    def where(self, keep: np.ndarray) -> "Records":
        if keep.all():
            return self
        inputs = self.inputs
        return replace(
            self,
            inputs=inputs[keep] if isinstance(inputs, np.ndarray) else list(compress(inputs, keep)),
            labels=None if self.labels is None else self.labels[keep],
            users=None if self.users is None else self.users[keep],
        )


@dataclass(frozen=True)
class Recipe:
    """The settings that go into an inferred schema."""

    task: Task = "auto"
    mean: float | None = None
    std: float | None = None
    tokens: Tokens = "auto"
    length: int = 64
    vocabulary_size: int = 2000
    typed_labels: bool = False
    """People typed them, so `Spam` and `spam` are one class."""
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        positive("data.std", self.std)
        require((self.mean is None) == (self.std is None), "data.mean and data.std go together: set both.")
        between("data.length", self.length, 1, 4096)
        between("data.vocabulary_size", self.vocabulary_size, 1, 1_000_000)


def cells(values: Sequence[Any]) -> np.ndarray:
    """Labels or user ids as an array that converts none of them."""
    return np.fromiter(values, object, len(values))


def usable(records: Records) -> tuple[Records, list[str]]:
    """Without the records that lack a text, a label or a user, or hold NaN; and a note on each kind."""
    inputs, labels = records.inputs, records.labels
    faults: dict[str, np.ndarray] = {}
    if isinstance(inputs, list):
        faults["no text"] = np.array([not text.strip() for text in inputs], bool)
    elif inputs.dtype.kind == "f":
        faults["a NaN or infinite input"] = ~np.isfinite(inputs).all(axis=tuple(range(1, inputs.ndim)))
    if labels is not None and labels.dtype.kind == "f":
        faults["no label"] = ~np.isfinite(labels).all(axis=tuple(range(1, labels.ndim)))
    elif labels is not None and labels.ndim == 1:
        spellings, codes = names.distinct(labels)
        faults["no label"] = np.array([names.is_missing(name) for name in spellings], bool)[codes]
    if records.users is not None:
        faults["no user"] = names.number_users(records.users)[0] < 0
    keep, notes = np.ones(len(records), bool), []
    for fault, rows in faults.items():
        if count := np.count_nonzero(rows & keep):
            notes.append(f"Dropped {count:,} of {len(records):,} records with {fault}.")
        keep &= ~rows
    return records.where(keep), notes


def infer(train: Records, test: Records | None, recipe: Recipe) -> tuple[Schema, list[str]]:
    """A schema that fits these records, and the parts of it that were learnt from them."""
    task = _task(train) if recipe.task == "auto" else recipe.task
    fields: dict[str, Any] = {"task": task}
    learnt = []
    if task != "next_token":
        require(train.labels is not None, f"data.task={task} needs labels: set data.label.")
    if task == "classification":
        fields["classes"] = train.classes or _classes([train] if test is None else [train, test], recipe)
        learnt += [] if train.classes else ["label set"]
    if task == "regression" and train.labels is not None:
        fields["targets"] = math.prod(train.labels.shape[1:])
    if isinstance(train.inputs, list) and recipe.tokenizer:
        fields |= {"tokens": "subword", "tokenizer": recipe.tokenizer}
        return Schema(input_shape=(recipe.length,), **fields), learnt
    if isinstance(train.inputs, list):
        usual: tokens.Unit = "character" if task == "next_token" else "word"
        unit = usual if recipe.tokens == "auto" else recipe.tokens
        vocabulary = tokens.commonest(train.inputs, unit, recipe.vocabulary_size)
        schema = Schema(input_shape=(recipe.length,), tokens=unit, vocabulary=vocabulary, **fields)
        return schema, [*learnt, "vocabulary"]
    require(task != "next_token", "data.task=next_token needs text, and these inputs are numbers: remove it.")
    public = train.scale if recipe.mean is None or recipe.std is None else (recipe.mean, recipe.std)
    if public is None:
        fields["mean"], fields["std"] = _scale(train.inputs)
        learnt.append("inputs' mean and standard deviation")
    else:
        fields["mean"], fields["std"] = public[:1], public[1:]
    return Schema(input_shape=train.inputs.shape[1:], **fields), learnt


def encode(
    records: Records, schema: Schema, owners: np.ndarray | None = None, labelled: bool = True
) -> Examples:
    """Each record's example depends on that record and the schema alone."""
    inputs = records.inputs
    if isinstance(inputs, np.ndarray):
        require(not schema.tokens, "The schema is for text, and this data is numbers: check data.schema.")
        x = _scaled(inputs, schema)
    elif schema.tokens is None:
        raise InputError("The schema is for numbers, and this data is text: check data.schema.")
    else:
        encoder = (
            subwords.Encoder(schema.tokenizer, schema.input_shape[0])
            if schema.tokens == "subword"
            else tokens.Encoder(schema.vocabulary, schema.tokens, schema.input_shape[0])
        )
        if schema.task == "next_token" and labelled:
            x, y, origins = encoder.windows(inputs)
            return Examples(x, y, None if owners is None else owners[origins])
        x = encoder.prompts(inputs) if schema.task == "next_token" else encoder.beginnings(inputs)
    if not labelled:
        return Examples(x, np.empty(0, np.float32 if schema.task == "regression" else np.int64))
    if records.labels is None:
        raise InputError(f"The task is {schema.task}, and this data has no labels: set data.label.")
    targets = _numbers if schema.task == "regression" else _class_numbers
    return Examples(x, targets(records.labels, schema), owners)


def _task(records: Records) -> Task:
    if records.labels is None:
        return "next_token" if isinstance(records.inputs, list) else "classification"
    if records.labels.ndim > 1:
        return "regression"
    try:
        values = records.labels.astype(float)
    except (TypeError, ValueError):
        return "classification"
    return "classification" if np.array_equal(values, values.round()) else "regression"


def _spellings(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    require(
        labels.ndim == 1, "Classification needs one label a record: give class numbers, not one-hot rows."
    )
    return names.distinct(labels)


def _classes(parts: list[Records], recipe: Recipe) -> tuple[str, ...]:
    found = {name for part in parts if part.labels is not None for name in _spellings(part.labels)[0]}
    if recipe.typed_labels:
        found = set({names.identity(name): name for name in sorted(found)}.values())
    require(
        2 <= len(found) <= MOST_CLASSES,
        f"The labels take {len(found):,} distinct value(s), and classification needs 2 to {MOST_CLASSES:,}: "
        "check the labels, or set data.task=regression for numbers.",
    )
    return tuple(sorted(found, key=lambda name: (natural_order(name.lower()), name)))


def _class_numbers(labels: np.ndarray, schema: Schema) -> np.ndarray:
    exact = {name: number for number, name in enumerate(schema.classes)}
    loose = {names.identity(name): number for name, number in exact.items()}
    spellings, codes = _spellings(labels)
    numbers = [exact.get(name, loose.get(names.identity(name), -1)) for name in spellings]
    if -1 in numbers:
        raise InputError(
            f"The label {spellings[numbers.index(-1)]!r} is not among the schema's classes: "
            "correct it, or add it to the schema before training."
        )
    return np.array(numbers, np.int64)[codes]


def _numbers(labels: np.ndarray, schema: Schema) -> np.ndarray:
    try:
        y = _float32(labels)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Regression needs numbers as labels ({error}): correct them or data.task."
        ) from None
    require(
        math.prod(y.shape[1:]) == schema.targets and bool(np.isfinite(y).all()),
        f"Regression needs {schema.targets} finite target(s) in each record: correct the labels.",
    )
    return y


def _float32(values: np.ndarray) -> np.ndarray:
    """A copy, with infinity for what is too large."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32, order="C")


def _scale(x: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """For each feature of a flat example, and over all the values of an image."""
    columns = x if x.ndim == 2 else x.reshape(-1, 1)
    pieces = np.array_split(columns, max(1, columns.size >> 20))
    mean = columns.mean(axis=0, dtype=np.float64)
    std = np.sqrt(sum(np.square(piece - mean).sum(axis=0) for piece in pieces) / len(columns))
    std[std <= 1e-7 * np.abs(mean)] = 1.0
    return tuple(mean.tolist()), tuple(std.tolist())


def _scaled(inputs: np.ndarray, schema: Schema) -> np.ndarray:
    width = math.prod(schema.input_shape)
    require(
        inputs.shape[1:] in (schema.input_shape, (width,)),
        f"The inputs have shape {list(inputs.shape[1:])}, not {list(schema.input_shape)} like the training "
        "data or the schema: check the files and data.shape.",
    )
    check_size(4 * inputs.size)
    x = _float32(inputs).reshape(len(inputs), width)
    x -= np.array(schema.mean, np.float32)
    x /= np.array(schema.std, np.float32)
    require(bool(np.isfinite(x).all()), "An input is NaN, infinite or too large for float32: correct it.")
    return x.reshape(len(inputs), *schema.input_shape)


def reshaped(x: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """Each example in the shape that `data.shape` gives, and never a bare number."""
    if shape is None:
        return x[:, None] if x.ndim == 1 else x
    require(
        min(shape, default=0) > 0 and math.prod(shape) == math.prod(x.shape[1:]),
        f"data.shape={list(shape)} does not hold an example's {math.prod(x.shape[1:]):,} values: fix it.",
    )
    return x.reshape(len(x), *shape)
