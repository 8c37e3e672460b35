"""Makes the caller's model take one packed array and return one tensor.

It is done by hooks on the model itself, so its class and the names of its weights stay the caller's own.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedpriv.core.errors import InputError, require
from fedpriv.core.packing import InputType, Packing
from fedpriv.data.sources.example_form import ExampleForm

_MAIN_OUTPUTS = ("logits", "out", "output", "outputs")
OutputKey = str | int | None


@dataclass(frozen=True)
class ModelCall:
    """What a run stores so that its model can be applied to new rows. It holds no value or length from the data."""

    form: ExampleForm
    types: tuple[InputType, ...]
    varying: bool = False
    padding: float | None = None
    output: OutputKey = None


@dataclass(frozen=True)
class UnpackInputs:
    form: ExampleForm
    packing: Packing

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.form.arguments(self.packing.unpack(args[0]))


@dataclass(frozen=True)
class JoinedOutputs:
    """A tuple or mapping of outputs as one row for each example, after the output that is scored."""

    container: type
    keys: tuple[Any, ...]
    shapes: tuple[tuple[int, ...] | None, ...]
    """For each example. `None`: one number for the batch."""

    @classmethod
    def of(cls, outputs: Any, count: int) -> "JoinedOutputs | None":
        parts = _parts(outputs)
        if not all(isinstance(each, Tensor) and each.shape[:1] in ((), (count,)) for each in parts.values()):
            return None
        shapes = tuple(tuple(each.shape[1:]) if each.dim() else None for each in parts.values())
        return cls(type(outputs), tuple(parts), shapes)

    def join(self, scored: Tensor, outputs: Any) -> Tensor:
        count, parts = len(scored), _parts(outputs)
        tensors = [
            scored,
            *(parts[key] if parts[key].dim() else parts[key].expand(count) for key in self.keys),
        ]
        return torch.cat([each.reshape(count, -1).to(scored.dtype) for each in tensors], dim=1)

    def split(self, joined: Tensor) -> Any:
        sizes = [math.prod(shape or ()) for shape in self.shapes]
        pieces = zip(joined[:, -sum(sizes) :].split(sizes, dim=1), self.shapes, strict=True)
        values = [piece.mean() if shape is None else piece.reshape(-1, *shape) for piece, shape in pieces]
        if self.container in (tuple, list):
            return self.container(values)
        return self.container(**dict(zip(self.keys, values, strict=True)))


@dataclass(frozen=True)
class PickOutput:
    key: OutputKey = None
    joined: JoinedOutputs | None = None

    def __call__(self, module: nn.Module, args: Any, outputs: Any) -> Tensor:
        scored = picked(outputs, self.key)
        return scored if self.joined is None else self.joined.join(scored, outputs)


@dataclass(frozen=True)
class OnAllOutputs:
    """A loss that takes all of the model's outputs, in their own form."""

    loss: Any
    joined: JoinedOutputs

    def __call__(self, outputs: Tensor, targets: Tensor) -> Any:
        return self.loss(self.joined.split(outputs), targets)


def picked(outputs: Any, key: OutputKey) -> Tensor:
    """The output named by `key`, or else the logits, the only tensor, or the first of a tuple."""
    if isinstance(outputs, Tensor):
        return outputs
    parts = _parts(outputs)
    tensors = [name for name, each in parts.items() if isinstance(each, Tensor) and each.dim()]
    require(
        bool(tensors),
        f"The model returns a {type(outputs).__name__} with no tensor in it: make it return one.",
    )
    if isinstance(key, int) and -len(parts) <= key < len(parts):
        key = list(parts)[key]
    if key is None:
        first = tensors[0] if len(tensors) == 1 or isinstance(outputs, tuple | list) else None
        key = next((name for name in _MAIN_OUTPUTS if name in tensors), first)
    if key not in tensors:
        raise InputError(
            f"The model returns the tensors {tensors}: say which is to be scored, as with model_output={tensors[0]!r}."
        )
    return parts[key]


def adapt(model: nn.Module, inputs: UnpackInputs | None, output: PickOutput | None) -> None:
    """In place of any earlier adaptation."""
    restore(model)
    require(
        not (isinstance(model, torch.jit.ScriptModule) and (inputs or output)),
        "A TorchScript model must take one tensor of one shape and return one: give the model as an nn.Module.",
    )
    if inputs:
        model.register_forward_pre_hook(inputs, prepend=True, with_kwargs=True)
    if output:
        model.register_forward_hook(output)


def restore(model: nn.Module) -> nn.Module:
    """Makes it the caller's own again, in place."""
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for number in [
            number for number, hook in hooks.items() if isinstance(hook, UnpackInputs | PickOutput)
        ]:
            del hooks[number]
            model._forward_pre_hooks_with_kwargs.pop(number, None)
    return model


def takes_varying_batches(model: nn.Module) -> bool:
    """Whether a batch's shape follows from its examples, so that it must never hold those of two protected units."""
    return any(
        isinstance(hook, UnpackInputs) and hook.packing.varying for hook in model._forward_pre_hooks.values()
    )


def _parts(outputs: Any) -> dict[Any, Any]:
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if isinstance(outputs, tuple | list):
        return dict(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    return dict(getattr(outputs, "__dict__", {}))
