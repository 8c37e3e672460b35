"""The user's own network, named by its import path."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedpriv.core.errors import require
from fedpriv.core.imports import imported
from fedpriv.core.task import TaskSpec
from fedpriv.models.base import ModelSpec, explained, is_text

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Custom(ModelSpec):
    """`target` is a class or a function. It is called with `arguments`, and with `task` if it takes one."""

    target: str | None
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(
            isinstance(self.target, str) and bool(self.target),
            "model=custom needs the import path of your class: set model._target_=my_module.MyNet.",
        )

    def build(self, task: TaskSpec) -> "nn.Module":
        from torch import nn

        from fedpriv.models.weight_types import in_float32

        factory = imported("model._target_", str(self.target))
        with explained(
            f"model._target_={self.target} could not be built", "give its arguments as +model.NAME=VALUE"
        ):
            offered = {"task": task} if "task" in inspect.signature(factory).parameters else {}
            model = factory(**(offered | dict(self.arguments)))
        require(
            isinstance(model, nn.Module),
            f"model._target_={self.target} made a {type(model).__name__}: it must return a torch.nn.Module.",
        )
        check_fit(in_float32(model), task)
        return model


def check_fit(model: "nn.Module", task: TaskSpec) -> None:
    """Refuse a model that cannot take the task's inputs, or whose outputs do not suit the task's own loss."""
    import torch

    from fedpriv.models.tasks import predict

    x = torch.ones(2, *task.input_shape, dtype=torch.int64 if task.vocabulary or is_text(task) else None)
    with explained(
        f"The model fails on a batch of shape {list(x.shape)}",
        "make it take this data's inputs and return one tensor",
    ):
        shape = tuple(predict(model, x, "cpu").shape)
    wanted = (2, *task.positions, task.outputs)
    if task.kind == "segmentation":
        wanted = (2, task.outputs, *task.positions)
        fits = shape == wanted or (task.outputs == 2 and shape == (2, 1, *task.positions))
    elif task.kind in ("classification", "next_token"):
        fits = shape[:-1] == wanted[:-1] and shape[-1] >= task.outputs
    else:
        fits = wanted in (shape, (*shape, 1)) or (task.kind == "reconstruction" and shape == x.shape)
    require(
        fits,
        f"The model returns shape {list(shape)} for 2 examples, and this task needs {list(wanted)}: "
        f"give its last layer {task.outputs} outputs.",
    )
