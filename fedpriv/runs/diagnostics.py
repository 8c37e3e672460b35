"""What only a simulation knows of a whole run: how the data is shared out, and whom the model serves worst.

All of it is read from clients' data without noise, so it is outside the guarantee. It comes from a bounded
sample of clients, and costs the same for a million of them as for a thousand.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedpriv.core.task import TaskSpec
from fedpriv.data.base import Clients, Examples
from fedpriv.models import tasks
from fedpriv.runs.workload import Workload

_PICTURED_CLIENTS = 60
_PICTURED_LABELS = 10
_TARGET_BINS = 5
_SIZED_CLIENTS = 5000
_SCORED_CLIENTS = 200
_ROWS_EACH = 64
_SCORED_VALUES = 2**22
"""Input values over all scored clients, which bounds the cost on large images and long texts."""
_BLOCK = 16


def partition(workload: Workload) -> dict[str, Any]:
    """The sizes of a sample of clients, and the label counts of a smaller one. It names no client."""
    clients, task = workload.data.clients, workload.data.task
    sample = _sample(clients.population, _SIZED_CLIENTS)
    sizes = clients.sizes(sample)
    levels = np.quantile(sizes, [0, 0.5, 1])
    found: dict[str, Any] = {
        "sampled": len(sample),
        "empty": int(np.count_nonzero(sizes == 0)),
        "sizes": dict(zip(("least", "median", "most"), levels.tolist(), strict=True)),
    }
    pictured = sample[sizes > 0][:_PICTURED_CLIENTS]
    if len(pictured):
        names, counts = _label_counts([y[rows] for _, y, rows in _each(clients, pictured)], task)
        found |= {"labels": names, "counts": sorted(counts.tolist())}
    return found


def classes(workload: Workload, weights: Tensor) -> dict[str, Any] | None:
    """Accuracy on the held-out examples of each class."""
    task, held_out = workload.data.task, workload.data.held_out
    if held_out is None or task.kind != "classification" or held_out.y.size != len(held_out.y):
        return None
    return {
        "names": _class_names(task),
        "accuracy": tasks.class_accuracies(workload.model_with(weights), held_out, task, workload.device),
        "examples": np.bincount(held_out.y.ravel().round().astype(np.int64), minlength=task.outputs).tolist(),
    }


def spread(workload: Workload, weights: Tensor) -> dict[str, Any] | None:
    """The score of each of a sample of clients: on their held-out examples if users have any."""
    data, model = workload.data, workload.model_with(weights)
    owned = data.held_out is not None and data.held_out.owners is not None
    parts = _held_out_users(data.held_out) if data.held_out and owned else _own_examples(data.clients)
    if data.held_out is not None:
        parts = (dataclasses.replace(part, unit=data.held_out.unit) for part in parts)
    scores = list(_scored(parts, model, workload))
    for name in ("accuracy", "rmse", "loss"):
        if scores and all(name in score for score in scores):
            values = sorted(round(score[name], 4) for score in scores)
            return {"score": name, "on": "held-out" if owned else "training", "values": values}
    return None


def _sample(population: int, most: int) -> np.ndarray:
    """The same for every run, so that the arms of a comparison are judged on the same clients."""
    return np.random.default_rng(0).choice(population, min(population, most), replace=False)


def _each(clients: Clients, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    for first in range(0, len(chosen), _BLOCK):
        block = clients.block(np.sort(chosen[first : first + _BLOCK]))
        for start, size in zip(block.starts, block.sizes, strict=True):
            yield block.x, block.y, block.rows[start : start + size]


def _own_examples(clients: Clients) -> Iterator[Examples]:
    sample = _sample(clients.population, _SIZED_CLIENTS)
    for x, y, rows in _each(clients, sample[clients.sizes(sample) > 0][:_SCORED_CLIENTS]):
        yield _some(x, y, rows)


def _held_out_users(held_out: Examples) -> Iterator[Examples]:
    assert held_out.owners is not None
    users = np.unique(held_out.owners)
    for user in users[_sample(len(users), _SCORED_CLIENTS)]:
        yield _some(held_out.x, held_out.y, np.flatnonzero(held_out.owners == user))


def _some(x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> Examples:
    rows = rows if len(rows) <= _ROWS_EACH else rows[_sample(len(rows), _ROWS_EACH)]
    return Examples(x[rows], y[rows])


def _scored(parts: Iterator[Examples], model: nn.Module, workload: Workload) -> Iterator[dict[str, float]]:
    task, values = workload.data.task, 0
    for count, part in enumerate(parts):
        if values > _SCORED_VALUES and count >= _BLOCK:
            return
        values += part.x.size * (task.outputs if task.kind == "next_token" else 1)
        yield tasks.evaluate(model, part, task, workload.device, workload.loss)


def _class_names(task: TaskSpec) -> list[str]:
    return list(task.class_names) or [str(number) for number in range(task.outputs)]


def _label_counts(targets: list[np.ndarray], task: TaskSpec) -> tuple[list[str], np.ndarray]:
    """The labels' names, and [clients, labels]. The rarest of many classes are counted together."""
    if task.kind not in ("classification", "regression"):
        return ["examples"], np.array([[len(y)] for y in targets])
    firsts = [y.reshape(len(y), -1)[:, 0] for y in targets]
    if task.kind == "regression":
        edges = np.quantile(np.concatenate(firsts), np.linspace(0, 1, _TARGET_BINS + 1)[1:-1])
        names = ["lowest targets", "low", "middle", "high", "highest targets"]
        return names, np.array([np.bincount(np.digitize(y, edges), minlength=_TARGET_BINS) for y in firsts])
    names = _class_names(task)
    counts = np.array([np.bincount(y.astype(np.int64), minlength=len(names)) for y in firsts])
    if len(names) <= _PICTURED_LABELS:
        return names, counts
    kept, rest = np.split(np.argsort(-counts.sum(0), kind="stable"), [_PICTURED_LABELS - 1])
    merged = np.column_stack([counts[:, kept], counts[:, rest].sum(1)])
    return [*(names[index] for index in kept), f"{len(rest):,} others"], merged
