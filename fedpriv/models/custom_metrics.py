"""The user's own loss and metrics."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedpriv.core.errors import require
from fedpriv.core.imports import imported
from fedpriv.models.base import Loss, explained
from fedpriv.models.tasks import Metric

_RESERVED = ("round", "epsilon", "delta", "unit", "observer", "clip_norm", "abandoned", "experiment")
"""Metrics share a line of `metrics.jsonl` with these."""


@dataclass(frozen=True)
class PerExample:
    """Any loss, as one that gives a number for each example, which padding and per-example clipping need."""

    loss: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point() and targets.numel() == outputs.numel():
            targets = targets.reshape(outputs.shape)  # [B, 1] less [B] would mix the examples
        if isinstance(self.loss, nn.Module) and any(b.device != outputs.device for b in self.loss.buffers()):
            self.loss.to(outputs.device)
        losses = self.loss(outputs, targets)
        if losses.dim() == 0:
            losses = self._one_by_one(outputs.unsqueeze(1), targets.unsqueeze(1))
        return losses if losses.dim() == 1 else losses.flatten(1).mean(1)

    def _one_by_one(self, outputs: Tensor, targets: Tensor) -> Tensor:
        try:
            return torch.func.vmap(self.loss)(outputs, targets)
        except RuntimeError:  # it branches on its values, or picks some with a mask
            return torch.stack([self.loss(*example) for example in zip(outputs, targets, strict=True)])


def per_example(loss: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    loss = _instance("loss", loss)
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss)
        if hasattr(loss, "reduction"):  # averaging a batch of one would cancel its class weight
            loss.reduction = "none"  # type: ignore[assignment]
    return PerExample(loss)


def named_loss(target: str) -> Loss:
    return per_example(_instance(f"loss={target}", imported("loss", target)))


def named_metrics(targets: Sequence[str]) -> dict[str, Metric]:
    return _by_name(
        (target.replace(":", ".").rpartition(".")[2], imported("metrics", target)) for target in targets
    )


def given_metrics(metrics: Mapping[str, Metric] | Sequence[Metric]) -> dict[str, Metric]:
    """From a mapping by name, or from functions that have names."""
    if isinstance(metrics, Mapping):
        return _by_name((str(name), metric) for name, metric in metrics.items())
    require(isinstance(metrics, list | tuple), "metrics must be a list of functions, or a mapping by name.")
    return _by_name((getattr(metric, "__name__", type(metric).__name__), metric) for metric in metrics)


def _by_name(metrics: Iterable[tuple[str, Any]]) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    for name, metric in metrics:
        require(name not in (*found, *_RESERVED), f"The name {name} is taken: give that metric another.")
        found[name] = _instance(f"The metric {name}", metric)
    return found


def _instance(what: str, found: Any) -> Any:
    with explained(f"{what} could not be built", "give its arguments defaults"):
        found = found() if isinstance(found, type) else found
    require(callable(found), f"{what} is not a function: give one that takes outputs and targets.")
    return found
