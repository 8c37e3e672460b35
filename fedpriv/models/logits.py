"""A model's class scores as logits, whichever form and layout it gives them in."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fedpriv.core.task import TaskSpec

_TINY = 1e-30


def scored_outputs(outputs: Tensor, task: TaskSpec) -> Tensor:
    """What metrics and predictions are made of, from what the loss takes."""
    if task.scored_shape is not None:
        outputs = outputs[:, : math.prod(task.scored_shape)].reshape(len(outputs), *task.scored_shape)
    return outputs.sigmoid() if task.sigmoid else outputs


def as_logits(outputs: Tensor, task: TaskSpec) -> Tensor:
    """Of the same shape. A lone score, and each of a multi-label task, is a sigmoid's; others are a softmax's."""
    if task.output_form == "logits" or not task.has_classes:
        return outputs
    probabilities = task.output_form == "probabilities"
    logs = outputs.clamp(min=_TINY).log() if probabilities else outputs
    if task.kind != "multi_label" and _classes_first(outputs, task).shape[1] > 1:
        return logs
    return logs - (1 - outputs if probabilities else -torch.expm1(outputs)).clamp(min=_TINY).log()


def class_logits(outputs: Tensor, task: TaskSpec) -> Tensor:
    """[n, classes, *positions]. A lone score is that of the second of two classes, as is each of several labels."""
    logits = _classes_first(as_logits(outputs, task), task)
    return functional.pad(logits, (0, 0) * (logits.dim() - 2) + (1, 0)) if logits.shape[1] == 1 else logits


def _classes_first(outputs: Tensor, task: TaskSpec) -> Tensor:
    if task.kind == "multi_label" or outputs.dim() == 1 or task.class_axis is None:
        return outputs.unsqueeze(1)
    if task.kind == "classification":
        return outputs.flatten(1)
    return outputs.movedim(-1 if task.kind == "next_token" else task.class_axis, 1)
