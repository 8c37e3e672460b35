"""The task of a model that is given from Python. Its sizes come from the model, so they reveal no data."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import nn
from torch.nn import functional

from fedpriv.core.errors import InputError, require
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import Examples
from fedpriv.data.sources.in_memory import Gathered
from fedpriv.models import tasks
from fedpriv.models.base import explained

Kind = Literal["classification", "regression", "next_token"]
_ON_LOGITS = (nn.BCEWithLogitsLoss, nn.CrossEntropyLoss)
_FUNCTIONS_ON_LOGITS = (functional.binary_cross_entropy_with_logits, functional.cross_entropy)
_TASK_FROM_LABELS = (
    "Whether the task is classification or regression was read from the private labels, outside the "
    "guarantee: give task='classification' or task='regression'."
)


def find_task(model: nn.Module, data: Gathered, loss: Any, kind: Kind | None) -> tuple[TaskSpec, Gathered]:
    """The task, and the data in the types that the model and the loss take. `model` is run, so give a copy."""
    data, shape = _inputs_that_fit(model, data)
    x, y = data.train.x, data.train.y
    width = shape[-1] if shape else 1
    if kind is None:
        kind, by_values = _kind(shape, y, loss)
        data = replace(data, caveats=(*data.caveats, *[_TASK_FROM_LABELS] * by_values))
    if kind == "regression":
        require(
            loss is not None or np.prod(shape) == np.prod(y.shape[1:]),
            f"The model returns {list(shape)} for each example, whose target is {list(y.shape[1:])}: make them "
            "agree, or give class numbers, or a loss.",
        )
        data = data.converted(lambda part: replace(part, y=part.y.astype(np.float32, copy=False)))
    elif kind == "next_token" or (y.size == len(y) and len(shape) <= 1):
        # A loss on one logit, such as BCEWithLogitsLoss, takes its labels as floats.
        as_floats, width = width == 1 and loss is not None, max(width, 2)
        data = data.converted(lambda part: _with_classes(part, kind, width, as_floats))
    ids = x.dtype.kind == "i"
    sizes = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
    vocabulary = max(sizes, default=0) if ids else 0
    return TaskSpec(kind, x.shape[1:], width, vocabulary=vocabulary, sequence=kind == "next_token"), data


def _inputs_that_fit(model: nn.Module, data: Gathered) -> tuple[Gathered, tuple[int, ...]]:
    """Whole numbers are ids if the model takes them as such, and otherwise features."""
    try:
        return data, _output_shape(model, data)
    except InputError as refusal:
        if data.train.x.dtype.kind == "f":
            raise
        floats = data.converted(lambda part: replace(part, x=part.x.astype(np.float32)))
        try:
            return floats, _output_shape(model, floats)
        except InputError:
            raise refusal from refusal.__cause__


def _output_shape(model: nn.Module, data: Gathered) -> tuple[int, ...]:
    """Tried on the rows with the extreme values, since a client with an id out of range would fail unseen."""
    for part in filter(None, (data.test, data.train)):
        x = part.x[[int(np.unravel_index(at, part.x.shape)[0]) for at in (part.x.argmin(), part.x.argmax())]]
        with explained(
            f"The model fails on a batch of shape {list(x.shape)} and type {x.dtype}",
            "make it take this data's inputs and return one tensor",
        ):
            shape = tuple(tasks.predict(model, x, "cpu").shape)
        require(
            shape[:1] == (2,), f"The model returns shape {list(shape)} for 2 examples: put the batch first."
        )
    return shape[1:]


def _kind(shape: tuple[int, ...], y: np.ndarray, loss: Any) -> tuple[Kind, bool]:
    """The task, and whether other labels of the same type and shape could have run as another."""
    whole = y.dtype.kind == "i"
    if isinstance(loss, _ON_LOGITS) or loss in (*_ON_LOGITS, *_FUNCTIONS_ON_LOGITS):
        return "classification", False
    if whole and len(shape) == 2 and y.shape[1:] == shape[:1]:
        return "next_token", False
    if np.prod(shape) != np.prod(y.shape[1:]):
        classes = whole or (y.size == len(y) and (y == y.round()).all())
        return "classification" if classes else "regression", not whole and y.size == len(
            y
        ) and loss is not None
    open_question = whole and loss is None and y.size == len(y)
    return "classification" if open_question and np.isin(y, (0, 1)).all() else "regression", open_question


def _with_classes(part: Examples, kind: Kind, classes: int, as_floats: bool) -> Examples:
    y = part.y if kind == "next_token" else part.y.reshape(len(part.y))
    wrong = (y >= classes) | (y != y.round()) | ((y < 0) & (kind != "next_token"))
    if wrong.any():
        raise InputError(
            f"The label {y[wrong][0]:g} does not fit a model with {classes} classes: number the classes from 0, "
            "and give the model an output for each. For numbers to predict, give task='regression'."
        )
    return replace(part, y=y.astype(np.float32 if as_floats else np.int64, copy=False))
