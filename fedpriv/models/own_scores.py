"""The user's own loss and metrics."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedpriv.core.checks import require
from fedpriv.core.imports import imported
from fedpriv.models.tasks import Loss, Metric


@dataclass(frozen=True)
class PerExample:
    """Any loss, as one that gives a number for each example, which padding and per-example clipping need."""

    loss: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.loss(outputs, targets)
        if losses.dim() == 0:
            losses = torch.func.vmap(self.loss)(outputs.unsqueeze(1), targets.unsqueeze(1))
        return losses if losses.dim() == 1 else losses.flatten(1).mean(1)


def per_example(loss: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        # Averaging a batch of one would cancel its class weight.
        loss = copy.deepcopy(loss)
        loss.reduction = "none"  # type: ignore[assignment]
    return PerExample(loss)


def named_loss(target: str) -> Loss:
    return per_example(_callable("loss", target))


def named_metrics(targets: Sequence[str]) -> dict[str, Metric]:
    return {target.replace(":", ".").rpartition(".")[2]: _callable("metrics", target) for target in targets}


def _callable(key: str, target: str) -> Any:
    found = imported(key, target)
    require(
        callable(found),
        f"{key}={target} is not a function or a class: name one that takes outputs and targets.",
    )
    return found() if isinstance(found, type) else found
