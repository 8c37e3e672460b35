"""Fits a model from Python to its data: the inputs that it takes, and what it returns."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.core.errors import InputError, require
from fedpriv.data.base import Examples
from fedpriv.data.lazy import read_batch
from fedpriv.data.sources.example_form import Reading
from fedpriv.data.sources.in_memory import Gathered
from fedpriv.models.adapter import JoinedOutputs, OutputKey, PickOutput, UnpackInputs, adapt, picked
from fedpriv.models.base import brief
from fedpriv.models.copies import seeded, training_copy

_CPU = torch.device("cpu")
_MOST_TRIALS = 32
_MORE_ROWS = 4
_KEEP_VALUES = (
    "View",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Permute",
    "Transpose",
    "Clone",
    "Clamp",
    "ToCopy",
    "Alias",
)


@dataclass(frozen=True)
class Returned:
    """What the model gave for two examples."""

    shape: tuple[int, ...]
    """Of the scored output, for one example."""
    label_shape: tuple[int, ...]
    """Of one label in the same batch."""
    activation: str
    """The last operation, such as `Sigmoid`, `Softmax` or `LogSoftmax`."""
    joined: JoinedOutputs | None
    lengths: frozenset[int]
    """The dimensions of `shape` that follow an example's length, and so are private."""


def reading_for(model: nn.Module, reading: Reading) -> Reading:
    """With what the model says of its inputs."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    try:
        parameters = list(inspect.signature(inner.forward).parameters.values())
    except (TypeError, ValueError):  # TorchScript
        parameters = []
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        parameters = []
    named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    config = getattr(model, "config", None)
    ids = [layer.padding_idx for layer in model.modules() if isinstance(layer, nn.Embedding)]
    generates = callable(can := getattr(inner, "can_generate", None)) and can()
    return replace(
        reading,
        parameters=tuple(each.name for each in named),
        required=max(1, sum(each.default is each.empty for each in named)),
        model_padding=next(
            (each for each in (getattr(config, "pad_token_id", None), *ids) if each is not None), None
        ),
        causal=bool(generates) and not getattr(config, "is_encoder_decoder", False),
    )


def fit(model: nn.Module, data: Gathered, loss: Any, key: OutputKey) -> tuple[Gathered, Returned]:
    """Adapts `model` in place. Whole numbers are ids if it takes them as such, and otherwise features."""
    trial, refusals = training_copy(model, _CPU).eval(), []
    for typed in _typings(data):
        adapt(trial, _unpacking(typed), None)
        try:
            for part, rows in zip((typed.test, typed.train), reversed(typed.extremes), strict=True):
                # A client with an id out of range would fail unseen.
                for at in range(0, len(rows) if part else 0, 2):
                    x, y = _batch(part, [*rows, rows[0]][at : at + 2])
                    outputs = _outputs(trial, x, typed)
            break
        except InputError as refusal:
            refusals.append(refusal)
    else:
        raise refusals[0]
    require(
        key is None or not isinstance(outputs, Tensor), "The model returns one tensor: remove model_output."
    )
    scored = picked(outputs, key)
    require(
        scored.shape[:1] == (2,),
        f"The model returns shape {list(scored.shape)} for 2 examples: put the batch first.",
    )
    joined = (
        None if isinstance(outputs, Tensor) or not _takes(loss, outputs, y) else JoinedOutputs.of(outputs, 2)
    )
    shape, label_shape, lengths = tuple(scored.shape[1:]), tuple(y.shape[1:]), frozenset[int]()
    if typed.packing.varying:
        found = [(shape, label_shape), *_shapes_by_length(trial, typed, key, joined)]
        shape, label_shape = max(found, key=lambda each: (len(each[0]), *map(math.prod, each)))
        lengths = frozenset(
            at
            for other, _ in found
            for at, size in enumerate(other)
            if len(other) == len(shape) and size != shape[at]
        )
    several = not isinstance(outputs, Tensor)
    with contextlib.suppress(InputError):  # some add auxiliary outputs in training
        several = several or not isinstance(_outputs(trial.train(), x, typed), Tensor)
    adapt(model, _unpacking(typed), PickOutput(key, joined) if several else None)
    if isinstance(outputs, tuple | list) and len(outputs) > 1 and key is None:
        note = "The model returns several outputs, and the first is scored: model_output= chooses another."
        typed = replace(typed, notes=(*typed.notes, note))
    return typed, Returned(shape, label_shape, _last_operation(scored), joined, lengths)


def _shapes_by_length(
    model: nn.Module, data: Gathered, key: OutputKey, joined: JoinedOutputs | None
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Of the scored output and of the label, for examples of several lengths."""
    for row in sorted({*data.extremes[0], *data.shortest, *range(min(_MORE_ROWS, len(data.train.y)))}):
        try:
            x, y = _batch(data.train, [row, row])
            outputs = _outputs(model, x, data)
        except InputError:  # too short for the model, until it is padded
            continue
        require(
            joined is None or JoinedOutputs.of(outputs, 2) == joined,
            "The loss takes several outputs, whose shapes change with an example's length: pad the examples to one "
            "public length, or write the loss for a single output.",
        )
        yield tuple(picked(outputs, key).shape[1:]), tuple(y.shape[1:])


def _typings(data: Gathered) -> Iterator[Gathered]:
    choices = {"float32": ["float32"], "int64": ["int64", "float32"], "bool": ["bool", "int64", "float32"]}
    combinations: Any = itertools.product(*(choices[kind] for kind in data.packing.types))
    for types in itertools.islice(combinations, _MOST_TRIALS):
        yield _typed(data, types)


def _typed(data: Gathered, types: Any) -> Gathered:
    packing = replace(data.packing, types=types)
    typed = data.converted(lambda part: replace(part, x=part.x.astype(packing.dtype, copy=False)))
    return replace(typed, packing=packing)


def _unpacking(data: Gathered) -> UnpackInputs | None:
    plain = data.form.count == 1 and data.form.call == "positional" and not data.packing.varying
    return None if plain else UnpackInputs(data.form, data.packing)


def _batch(part: Examples | None, rows: list[int]) -> tuple[Tensor, Tensor]:
    assert part is not None
    x, y = read_batch(part.x, part.y, np.array(rows))
    return torch.tensor(x), torch.tensor(y)


def _outputs(model: nn.Module, x: Tensor, data: Gathered) -> Any:
    try:
        with seeded(0, _CPU), torch.enable_grad():
            return model(x.clone())
    except Exception as error:
        form, inputs = data.form, data.packing.unpack(x)
        if form.call == "mapping" and not isinstance(error, RuntimeError | IndexError):
            raise InputError(
                f"The model takes one input, and the examples have {list(form.names)}: say which it takes, as with "
                f"inputs=[{form.names[0]!r}]."
            ) from error
        shapes = " and ".join(
            f"shape {list(each.shape)} and type {str(each.dtype).removeprefix('torch.')}" for each in inputs
        )
        cause = (
            "its forward pass expects something else" if isinstance(error, AttributeError) else brief(error)
        )
        last = form.count > 1 and form.label == -1 and not form.nested
        hint = " If the label is not an example's last part, give its position, as with label=1." * last
        raise InputError(
            f"The model fails on a batch of {shapes} ({cause}): make it take this data's inputs.{hint}"
        ) from error


def _takes(loss: Any, outputs: Any, y: Tensor) -> bool:
    """Whether the loss is written for all the outputs together."""
    if loss is not None and not isinstance(loss, type):
        for targets in (y, y.float()):
            with contextlib.suppress(Exception), seeded(0, _CPU):
                return isinstance(loss(outputs, targets), Tensor)
    return False


def _last_operation(outputs: Tensor) -> str:
    node: Any = outputs.grad_fn
    while node is not None and node.name().removeprefix("Unsafe").startswith((*_KEEP_VALUES, "Select")):
        node = node.next_functions[0][0]
    return "" if node is None else str(node.name()).partition("Backward")[0]
