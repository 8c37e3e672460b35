"""The task of a model that is given from Python. Its sizes come from the model, so they reveal no data."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from torch import nn
from torch.nn import functional

from fedpriv.core.errors import InputError, require
from fedpriv.core.task import NO_TARGET, OutputForm, TaskKind, TaskSpec
from fedpriv.data.base import RULES, Examples
from fedpriv.data.lazy import LazyRows
from fedpriv.data.sources.in_memory import Gathered
from fedpriv.runs.own_model import Returned

LossFamily = Literal["none", "binary", "classes", "numbers", "other"]
_KNOWN_LOSSES: tuple[tuple[type, Any, LossFamily, OutputForm], ...] = (
    (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits, "binary", "logits"),
    (nn.MultiLabelSoftMarginLoss, functional.multilabel_soft_margin_loss, "binary", "logits"),
    (nn.BCELoss, functional.binary_cross_entropy, "binary", "probabilities"),
    (nn.CrossEntropyLoss, functional.cross_entropy, "classes", "logits"),
    (nn.NLLLoss, functional.nll_loss, "classes", "log_probabilities"),
    (nn.MSELoss, functional.mse_loss, "numbers", "logits"),
    (nn.L1Loss, functional.l1_loss, "numbers", "logits"),
    (nn.SmoothL1Loss, functional.smooth_l1_loss, "numbers", "logits"),
    (nn.HuberLoss, functional.huber_loss, "numbers", "logits"),
)
_FORMS: dict[str, OutputForm] = {
    "Sigmoid": "probabilities",
    "Softmax": "probabilities",
    "LogSigmoid": "log_probabilities",
    "LogSoftmax": "log_probabilities",
}
_TASK_FROM_LABELS = (
    "Whether the task is classification or regression was read from the private labels, outside the "
    "guarantee: give task='classification' or task='regression'."
)
_CLASSES_FROM_LENGTH = (
    "The model has a class for each position, so the number of classes that the run stores is the longest example's "
    "length, outside the guarantee: pad the examples to one public length."
)


@dataclass(frozen=True)
class _Evidence:
    """For one example: the shapes of the output, the label and the input."""

    shape: tuple[int, ...]
    labels: tuple[int, ...]
    inputs: tuple[int, ...]
    integers: bool
    """Whether the labels have an integer type."""
    values: np.ndarray
    family: LossFamily
    form: OutputForm
    activation: str
    lengths: frozenset[int]
    """The dimensions of `shape` that follow an example's length. One that equals the classes does so by chance."""

    @property
    def single(self) -> bool:
        return math.prod(self.labels) == 1

    @property
    def alike(self) -> bool:
        """Whether there is an output for each label."""
        return math.prod(self.shape) == math.prod(self.labels)

    @property
    def whole(self) -> bool:
        return bool((self.values == self.values.round()).all())

    @property
    def flags(self) -> bool:
        return bool(np.isin(self.values, (0, 1)).all())

    @property
    def classes_first(self) -> bool:
        fits = len(self.shape) > 1 and self.labels in (self.shape[1:], (1, *self.shape[1:]))
        return fits and 0 not in self.lengths

    @property
    def classes_last(self) -> bool:
        return len(self.shape) > 1 and self.labels == self.shape[:-1] and not self.ends_in_length

    @property
    def ends_in_length(self) -> bool:
        return len(self.shape) - 1 in self.lengths

    @property
    def independent(self) -> bool:
        """Whether each output is a yes or a no of its own."""
        return "Softmax" not in self.activation and (self.family == "binary" or "Sigmoid" in self.activation)


def find_task(
    model: nn.Module,
    data: Gathered,
    returned: Returned,
    loss: Any,
    kind: TaskKind | None,
    form: OutputForm | None = None,
    rules: int = RULES,
) -> tuple[TaskSpec, Gathered]:
    """The task, and the labels in the type that the loss takes."""
    family, usual = _family(loss)
    activation = "" if rules == 1 and loss is None else returned.activation
    form = form or _FORMS.get(activation, usual)
    integers, shape = data.train.y.dtype.kind == "i", returned.shape
    seen = _Evidence(
        shape,
        returned.label_shape,
        data.packing.shape,
        integers,
        data.label_values,
        family,
        form,
        activation,
        returned.lengths,
    )
    if kind is None:
        tagger = type(model).__name__.endswith("ForTokenClassification")
        kind, by_values = (
            ("segmentation", False) if tagger else (_first_release if rules == 1 else _kind)(seen)
        )
        data = replace(data, caveats=(*data.caveats, *[_TASK_FROM_LABELS] * by_values))
    if kind == "classification" and rules != 1:
        kind = _kind_of_classes(seen)
    if kind in ("classification", "next_token") and seen.ends_in_length:
        data = replace(data, caveats=(*data.caveats, _CLASSES_FROM_LENGTH))
    ids = data.packing.dtype.kind == "i"
    sizes = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
    task = TaskSpec(
        kind,
        data.packing.shape,
        shape[-1] if shape else 1,
        vocabulary=max(sizes, default=0) if ids else 0,
        sequence=kind == "next_token",
        scored_shape=shape if returned.joined else None,
    )
    if task.has_classes:
        return _with_classes(
            replace(task, output_form=form), data, seen, getattr(loss, "ignore_index", NO_TARGET)
        )
    _require_numbers(kind, seen, data)
    outputs = task.outputs if kind == "regression" else math.prod(shape)
    task = replace(task, outputs=1 if seen.lengths or (data.packing.varying and len(shape) > 1) else outputs)
    return replace(task, sigmoid=family == "binary" and form == "logits"), _labels_as(data, np.float32)


def _family(loss: Any) -> tuple[LossFamily, OutputForm]:
    for module, function, family, form in _KNOWN_LOSSES:
        if isinstance(loss, module) or loss is module or loss is function:
            return family, form
    return "none" if loss is None else "other", "logits"


def _kind(seen: _Evidence) -> tuple[TaskKind, bool]:
    """The task, and whether other labels of the same type and shape could have run as another."""
    if seen.family == "classes":
        return "classification", False
    if seen.family == "binary":
        copies = not seen.integers and not seen.single and seen.labels == seen.inputs
        return "reconstruction" if copies and not seen.flags else "classification", copies
    if seen.integers and len(seen.shape) == 2 and seen.classes_last:
        return "next_token", False
    if not seen.alike:
        by_class = seen.single or (seen.classes_first and seen.family == "none")
        if seen.integers or (by_class and seen.whole):
            return "classification", not seen.integers and seen.family != "none"
        if math.prod(seen.shape) == 1 and seen.labels == (2,) and seen.family == "other":
            _say("The model gives one number for two labels", "task='survival' if they are (event, time)")
        if seen.classes_first and seen.whole:
            _say("The labels look like masks", "task='segmentation' if they are")
        return "regression", by_class and seen.family != "none"
    if seen.family == "numbers":
        return "regression", False
    if seen.form != "logits":
        return "classification" if seen.flags else "regression", True
    if seen.single and seen.integers and seen.family == "none":
        return "classification" if seen.flags else "regression", True
    if seen.flags and len(np.unique(seen.values)) > 1:
        require(
            seen.single or seen.family != "none",
            f"The labels are {list(seen.labels)} values of 0 and 1, with an output for each, which fits several tasks: "
            "give task='multi_label', 'segmentation' (a mask), 'classification' (one-hot) or 'regression'.",
        )
        _say(
            "The labels are all 0 or 1",
            "task='classification', 'multi_label' or 'segmentation' if they are classes",
        )
    return "regression", False


def _say(finding: str, choice: str) -> None:
    warnings.warn(
        f"{finding}, and the model is scored as a regression: give {choice}, or else task='regression'.",
        stacklevel=6,
    )


def _first_release(seen: _Evidence) -> tuple[TaskKind, bool]:
    """As `_kind`, for a run that release 0.1 began."""
    if seen.family in ("binary", "classes") and (
        seen.form == "logits" or seen.activation in ("Softmax", "LogSoftmax")
    ):
        return "classification", False
    if seen.integers and len(seen.shape) == 2 and seen.classes_last:
        return "next_token", False
    if not seen.alike:
        classes = seen.integers or (seen.single and seen.whole)
        return (
            "classification" if classes else "regression",
            not seen.integers and seen.single and seen.family != "none",
        )
    open_question = seen.integers and seen.family == "none" and seen.single
    return "classification" if open_question and seen.flags else "regression", open_question


def _kind_of_classes(seen: _Evidence) -> TaskKind:
    if seen.single:
        return "classification"
    if not seen.alike:
        return "segmentation" if seen.classes_first or seen.classes_last else "classification"
    if not seen.independent:
        return "classification"
    one_mask = len(seen.shape) > 1 and (seen.shape[0] == 1 or seen.shape == seen.inputs[1:])
    return "segmentation" if one_mask else "multi_label"


def _require_numbers(kind: TaskKind, seen: _Evidence, data: Gathered) -> None:
    if kind != "survival":
        require(
            seen.family != "none" or seen.alike,
            f"The model returns {list(seen.shape)} for each example, whose target is {list(seen.labels)}: make them "
            "agree, or give class numbers, or a loss. For an event and a time, give task='survival'.",
        )
        return
    require(
        seen.labels == (2,) and math.prod(seen.shape) == 1,
        f"For survival the model returns one log hazard, and a label is (event, time), not {list(seen.shape)} and "
        f"{list(seen.labels)}: change them.",
    )
    require(
        all(
            np.isin(np.asarray(part.y)[:, 0], (0, 1)).all() for part in filter(None, (data.train, data.test))
        ),
        "A survival label is (event, time), and its event is 1, or 0 if censored: put the event first.",
    )


def _with_classes(task: TaskSpec, data: Gathered, seen: _Evidence, ignored: int) -> tuple[TaskSpec, Gathered]:
    shapes = (
        f"The model returns {list(seen.shape)} for each example, whose label has shape {list(seen.labels)}"
    )
    if task.kind == "multi_label":
        require(seen.alike, f"{shapes}: give it an output for each label.")
        require(
            bool(((seen.values >= 0) & (seen.values <= 1)).all()),
            f"Each of several labels is 0 or 1, and here they run from {seen.values.min():g} to {seen.values.max():g}: "
            "give a column for each label.",
        )
        return replace(
            task, outputs=seen.shape[0] if seen.shape and 0 not in seen.lengths else 1
        ), _labels_as(data, np.float32)
    if task.kind == "classification" and not (seen.single and len(seen.shape) <= 1):
        require(
            seen.alike or seen.family != "none",
            f"{shapes}: give one class number for each example, or a loss.",
        )
        return task, _labels_as(data, np.float32) if seen.alike else data
    values = seen.values
    shape: tuple[int, ...] | None = () if task.kind == "classification" else None
    if task.kind == "segmentation":
        first = seen.classes_first and not (
            seen.classes_last and data.packing.dtype.kind == "i" and seen.family != "classes"
        )
        fits = (
            first or seen.classes_last or (seen.alike and (seen.shape[0] == 1 or seen.shape == seen.labels))
        )
        require(fits, f"{shapes}: make it return [classes, ...] for a mask of class numbers.")
        axis = 1 if first or (seen.alike and seen.shape[0] == 1) else -1 if seen.classes_last else None
        task = replace(task, outputs=1 if axis is None else seen.shape[min(axis, 0)], class_axis=axis)
        shape = (
            seen.shape[1:] if axis == 1 and seen.family == "classes" and not data.packing.varying else None
        )
        values = values[:0] if seen.family == "other" else values[values != ignored]
    elif task.kind == "next_token":
        values = values[values >= 0]
    # A loss on one logit, such as BCEWithLogitsLoss, takes its labels as floats.
    as_floats, classes = task.outputs == 1 and seen.family != "none", max(task.outputs, 2)
    if as_floats and seen.family == "binary":  # it takes soft labels too
        values = values[(values < 0) | (values > 1)]
    as_floats |= task.kind == "segmentation" and seen.family == "other" and not seen.integers
    wrong = values[(values >= classes) | (values != values.round()) | (values < 0)]
    if len(wrong):
        raise InputError(
            f"The label {wrong[0]:g} does not fit a model with {classes} classes: number the classes from 0, "
            "and give the model an output for each. For numbers to predict, give task='regression'."
        )
    return replace(task, outputs=classes), _labels_as(data, np.float32 if as_floats else np.int64, shape)


def _labels_as(data: Gathered, dtype: type, shape: tuple[int, ...] | None = None) -> Gathered:
    def converted(part: Examples) -> Examples:
        y: Any = part.y.astype(dtype, copy=False)
        if shape is not None:
            y = replace(y, example_shape=shape) if isinstance(y, LazyRows) else y.reshape(len(y), *shape)
        return replace(part, y=y)

    return data.converted(converted)
