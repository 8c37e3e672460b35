"""The public description of a learning problem: all that a model needs to know about the data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TaskSpec:
    """Plain JSON values only, since it is stored with a run and sent to devices."""

    kind: Literal["classification", "regression", "next_token"]
    input_shape: tuple[int, ...]
    """Of one example."""
    outputs: int
    """Classes, regression targets or vocabulary size."""
    class_names: tuple[str, ...] = ()
