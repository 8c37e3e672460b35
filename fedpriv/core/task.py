"""The public description of a learning problem: all that a model needs to know about the data."""

from dataclasses import dataclass
from typing import Literal

PADDING = 0
"""The input id that fills a token sequence out to its length, on the right."""
NO_TARGET = -100
"""The next-token target of a position that is not scored, as in PyTorch's `ignore_index`."""


@dataclass(frozen=True)
class TaskSpec:
    """Plain JSON values only, since it is stored with a run and sent to devices."""

    kind: Literal["classification", "regression", "next_token"]
    input_shape: tuple[int, ...]
    """Of one example."""
    outputs: int
    """Classes, regression targets or vocabulary size."""
    class_names: tuple[str, ...] = ()
    vocabulary: int = 0
    """The number of input ids. 0 where the inputs are float features."""
    sequence: bool = False
    """Whether the ids are a text's tokens, filled out with `PADDING`, and not one id for each column."""
