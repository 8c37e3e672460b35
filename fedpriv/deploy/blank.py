"""Stand-in data, for a party that must build and check a model without reading anyone's examples."""

import numpy as np

from fedpriv.core.task import TaskSpec


def blank_example(task: TaskSpec) -> tuple[np.ndarray, np.ndarray]:
    """A batch of the task's shapes. Checks made on it cannot depend on anyone's data."""
    ids = task.vocabulary or task.kind == "next_token"
    x = np.ones((2, *task.input_shape), np.int64 if ids else np.float32)
    if task.kind == "survival":
        return x, np.array([[1, 1], [1, 2]], np.float32)
    if task.kind == "reconstruction":
        return x, x.astype(np.float32)
    if task.kind in ("regression", "multi_label"):
        return x, np.ones((2, task.outputs), np.float32)
    return x, np.zeros((2, *task.positions), np.int64)
