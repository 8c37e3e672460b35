"""The user's own loss and metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fedpriv.core.errors import require
from fedpriv.core.imports import imported
from fedpriv.models.base import Loss, explained
from fedpriv.models.own_loss import OwnLoss
from fedpriv.models.tasks import Metric

_RESERVED = ("round", "epsilon", "delta", "unit", "observer", "clip_norm", "abandoned", "experiment")
"""Metrics share a line of `metrics.jsonl` with these."""


def per_example(loss: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    return OwnLoss.of(_instance("loss", loss))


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
