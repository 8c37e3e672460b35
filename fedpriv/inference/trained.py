"""A trained model with its preprocessing."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.accounting.accounts import Guarantee
from fedpriv.core.errors import require
from fedpriv.core.task import PADDING
from fedpriv.data.preprocessing.tokens import RESERVED
from fedpriv.inference import inputs
from fedpriv.inference.stored import StoredRun
from fedpriv.models import tasks
from fedpriv.models.logits import as_logits, class_logits

_CHUNK = 512


class TrainedModel:
    """What `fedpriv.load` returns.

    Rows are a path, or what the run trained on as it was before preprocessing: a data frame or a list of
    mappings for a table, a list of texts, or an array.
    """

    module: nn.Module
    """The network, on the CPU and in evaluation mode."""
    classes: tuple[str, ...]
    """The names of the classes or tokens, in output order. Empty where there are none."""
    guarantees: tuple[Guarantee, ...]
    """As the model's file states them."""

    def __init__(self, run: StoredRun, module: nn.Module) -> None:
        self._run, self.module = run, module
        self.classes, self.guarantees = run.task.class_names, run.guarantees

    def __repr__(self) -> str:
        privacy = "; ".join(map(str, self.guarantees)) or "no privacy guarantee"
        return f"<TrainedModel from {self._run.folder}: {self._run.task.kind}; {privacy}>"

    def predict(self, rows: Any) -> np.ndarray:
        """For each row its class or next token, by name where they have names, or numbers in the label's unit.

        Several labels give [rows, labels] of 0 and 1, a segmentation its mask, and survival the log hazard.
        """
        task, chunks = self._run.task, predictions(self._run, self.module, self._inputs(rows))
        if not task.has_classes:
            values = np.concatenate(list(chunks))
            return values[:, 0] if values.shape[1:] == (1,) else values
        if task.kind == "multi_label":
            return np.concatenate([(chances > 0.5).astype(np.int64) for chances in chunks])
        best = np.concatenate([chances.argmax(self._class_axis) for chances in chunks])
        return np.array(self.classes)[best] if self.classes else best

    def probabilities(self, rows: Any) -> np.ndarray:
        """[rows, classes] in the order of `classes`, or [rows, labels]. A segmentation has them at each position."""
        task = self._run.task
        require(task.has_classes, f"A {task.kind} model has no classes: use predict.")
        return np.concatenate(list(predictions(self._run, self.module, self._inputs(rows))))

    @property
    def _class_axis(self) -> int:
        return self._run.task.class_axis or 1

    def _inputs(self, rows: Any) -> np.ndarray:
        if isinstance(rows, str | os.PathLike):
            return inputs.from_file(self._run, Path(rows), {}).x
        return inputs.from_python(self._run, rows)


def predictions(run: StoredRun, module: nn.Module, x: np.ndarray) -> Iterator[np.ndarray]:
    """For one chunk of rows after another: the classes' probabilities, or targets in the label's own unit."""
    task, device = run.task, next(module.parameters()).device
    size = min(_CHUNK, tasks.most_rows(task))
    for start in range(0, max(len(x), 1), size):
        rows = x[start : start + size]
        outputs = tasks.predict(module, rows, device)
        if task.kind == "next_token":
            yield (
                _after_the_prompt(run, as_logits(outputs, task), rows)[:, : task.outputs]
                .double()
                .softmax(1)
                .numpy()
            )
        elif task.kind == "multi_label":
            yield as_logits(outputs.double(), task).sigmoid().numpy()
        elif task.has_classes:
            require(
                task.kind == "segmentation" or outputs.shape[2:].numel() == 1,
                "This model gives several labels for each row: call its `module` yourself.",
            )
            chances = class_logits(outputs.double(), task)[:, : task.outputs].softmax(1)
            yield chances.movedim(1, task.class_axis or 1).numpy()
        else:
            yield _numbers(run, outputs.double().numpy())


def _numbers(run: StoredRun, outputs: np.ndarray) -> np.ndarray:
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    return outputs if run.from_python else inputs.in_own_units(run, outputs)


def _after_the_prompt(run: StoredRun, outputs: Tensor, rows: np.ndarray) -> Tensor:
    if run.from_python:  # whose ids are the caller's own, so 0 need not be padding
        return outputs[:, -1]
    last = np.maximum((rows != PADDING).sum(1) - 1, 0)
    logits = outputs[torch.arange(len(rows)), torch.tensor(last)]
    subwords = (run.schema or {}).get("tokens") == "subword"  # of which only the padding is no real token
    logits[:, : 1 if subwords else len(RESERVED)] = -torch.inf
    return logits
