"""The public description of a learning problem: all that a model needs to know about the data."""

import math
from dataclasses import dataclass
from typing import Literal

PADDING = 0
"""The input id that fills a token sequence out to its length, on the right."""
NO_TARGET = -100
"""The target of a token or pixel that is not scored, as in PyTorch's `ignore_index`."""

TaskKind = Literal[
    "classification", "multi_label", "segmentation", "next_token", "regression", "reconstruction", "survival"
]
"""For n examples, each has these targets `y`, this meaning of `TaskSpec.outputs`, and these model outputs:

- `classification`: int64 [n]; the classes; [n, classes], or [n, 1] for the second of two classes.
- `multi_label`: float32 [n, labels] of 0 and 1; the labels, which `class_names` names; [n, labels].
- `segmentation`: int64 [n, *positions]; the classes; [n, classes, *positions], or one channel for two classes.
- `next_token`: int64 [n, tokens]; the vocabulary; [n, tokens, vocabulary].
- `regression`: float32 [n, targets] or [n]; the targets, which `class_names` may name; [n, targets].
- `reconstruction`: float32, equal to the inputs; the values of one input; the inputs' shape, or flattened.
- `survival`: float32 [n, 2], which is the event (1, or 0 if censored) and then the time; 1; [n, 1] log hazards.
"""
OutputForm = Literal["logits", "probabilities", "log_probabilities"]


@dataclass(frozen=True)
class TaskSpec:
    """Plain JSON values only, since it is stored with a run and sent to devices."""

    kind: TaskKind
    input_shape: tuple[int, ...]
    """Of one example."""
    outputs: int
    """Classes, labels, regression targets or vocabulary size."""
    class_names: tuple[str, ...] = ()
    vocabulary: int = 0
    """The number of input ids. 0 where the inputs are float features."""
    sequence: bool = False
    """Whether the ids are a text's tokens, filled out with `PADDING`, and not one id for each column."""
    output_form: OutputForm = "logits"
    """How the model scores classes."""
    class_axis: int | None = 1
    """Of a segmentation's outputs: 1, −1 as in a sequence tagger, or `None` for one score at each position."""
    scored_shape: tuple[int, ...] | None = None
    """Where a loss takes several outputs, which are then joined in a row: the shape of the first, which is scored."""
    sigmoid: bool = False
    """Whether the numbers that are estimated are the sigmoid of the outputs, as under `BCEWithLogitsLoss`."""

    @property
    def has_classes(self) -> bool:
        return self.kind in ("classification", "multi_label", "segmentation", "next_token")

    @property
    def fits_numbers(self) -> bool:
        """Whether the outputs estimate the targets themselves, and are scored by squared error."""
        return self.kind in ("regression", "reconstruction")

    @property
    def positions(self) -> tuple[int, ...]:
        """The tokens or pixels of an input that each have a class. An image has its channels first."""
        if self.kind == "segmentation" and not self.vocabulary and len(self.input_shape) > 1:
            return self.input_shape[:-1] if self.class_axis == -1 else self.input_shape[1:]
        return self.input_shape if self.kind in ("segmentation", "next_token") else ()

    @property
    def output_size(self) -> int:
        """The numbers that the model returns for one example."""
        return math.prod(self.positions) * self.outputs
