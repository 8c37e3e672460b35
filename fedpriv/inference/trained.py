"""A trained model with its preprocessing."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.accounting.accounts import Guarantee
from fedpriv.core.errors import require
from fedpriv.core.task import PADDING
from fedpriv.data.preprocessing.tokens import RESERVED
from fedpriv.inference import inputs
from fedpriv.inference.stored import StoredRun
from fedpriv.models import tasks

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
        """For each row its class or next token, by name where they have names, or numbers in the label's unit."""
        x = self._inputs(rows)
        if self._run.task.kind == "regression":
            values = np.concatenate(list(predictions(self._run, self.module, x)))
            return values[:, 0] if values.shape[1] == 1 else values
        best = np.concatenate([chances.argmax(1) for chances in predictions(self._run, self.module, x)])
        return np.array(self.classes)[best] if self.classes else best

    def probabilities(self, rows: Any) -> np.ndarray:
        """[rows, classes], in the order of `classes`."""
        require(self._run.task.kind != "regression", "A regression has no classes: use predict.")
        return np.concatenate(list(predictions(self._run, self.module, self._inputs(rows))))

    def _inputs(self, rows: Any) -> np.ndarray:
        if isinstance(rows, str | os.PathLike):
            return inputs.from_file(self._run, Path(rows), {}).x
        return inputs.from_python(self._run, rows)


def predictions(run: StoredRun, module: nn.Module, x: np.ndarray) -> Iterator[np.ndarray]:
    """For one chunk of rows after another: the classes' probabilities, or targets in the label's own unit."""
    device = next(module.parameters()).device
    label = (run.schema or {}).get("label", {})
    size = min(_CHUNK, tasks.most_rows(run.task))
    for start in range(0, max(len(x), 1), size):
        rows = x[start : start + size]
        outputs = tasks.predict(module, rows, device)
        if run.task.kind == "next_token":
            outputs = _after_the_prompt(run, outputs, rows)
        outputs = (outputs.unsqueeze(1) if outputs.dim() == 1 else outputs).double()
        if run.task.kind == "regression":
            yield outputs.flatten(1).numpy() * float(label.get("scale", 1)) + float(label.get("center", 0))
            continue
        require(
            outputs.dim() == 2, "This model gives several labels for each row: call its `module` yourself."
        )
        logits = functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
        yield logits[:, : run.task.outputs].softmax(1).numpy()


def _after_the_prompt(run: StoredRun, outputs: Tensor, rows: np.ndarray) -> Tensor:
    if run.from_python:  # whose ids are the caller's own, so 0 need not be padding
        return outputs[:, -1]
    last = np.maximum((rows != PADDING).sum(1) - 1, 0)
    logits = outputs[torch.arange(len(rows)), torch.tensor(last)]
    subwords = (run.schema or {}).get("tokens") == "subword"  # of which only the padding is no real token
    logits[:, : 1 if subwords else len(RESERVED)] = -torch.inf
    return logits
