"""Shallow models on ids: a recommender on a table's columns, and a bag of words.

Most ids are rare, so these need a higher `train.lr` than dense models do. `local_lr` is its default.
"""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval
from torch import Tensor, nn

from fedpriv.core.task import PADDING, TaskSpec
from fedpriv.models.base import ModelSpec, require_id_columns, require_labelled_text


@dataclass(frozen=True)
class Recommender(ModelSpec):
    """A factorisation machine (Rendle 2010): a weight for each id, and a low-rank term for each pair."""

    self_contained = True

    rank: Annotated[int, Interval(ge=0, le=1024)] = 4

    def build(self, task: TaskSpec) -> nn.Module:
        require_id_columns("recommender", task)
        # An example moves one weight for each column, so the stable learning rate falls with their number.
        lr = min(1.0, 5 / task.input_shape[0]) * (0.1 if task.kind == "regression" else 1.0)
        return FactorisationMachine(task.vocabulary, self.rank, task.outputs, lr)


@dataclass(frozen=True)
class Bag(ModelSpec):
    """A linear model on a text's token counts, divided by the square root of its length."""

    self_contained = True

    def build(self, task: TaskSpec) -> nn.Module:
        require_labelled_text("bag", task)
        return BagOfTokens(task.vocabulary, task.outputs, 0.1 if task.kind == "regression" else 1.0)


class FactorisationMachine(nn.Module):
    def __init__(self, ids: int, rank: int, outputs: int, local_lr: float = 1.0) -> None:
        super().__init__()
        self.local_lr = local_lr
        self.effects = nn.Embedding(ids, outputs)
        self.factors = nn.Embedding(ids, rank) if rank else None
        self.head = nn.Linear(max(rank, 1), outputs)
        nn.init.zeros_(self.effects.weight)
        nn.init.zeros_(self.head.bias)
        if self.factors is not None:
            nn.init.normal_(self.factors.weight, std=0.05)

    def forward(self, ids: Tensor) -> Tensor:
        effects = self.effects(ids).sum(1)
        if self.factors is None:
            return effects + self.head(effects.new_zeros(len(ids), 1))
        factors = self.factors(ids)
        return effects + self.head((factors.sum(1).square() - factors.square().sum(1)) / 2)


class BagOfTokens(nn.Module):
    """It has no bias: the tokens that most texts share serve as one."""

    def __init__(self, tokens: int, outputs: int, local_lr: float = 1.0) -> None:
        super().__init__()
        self.local_lr = local_lr
        self.effects = nn.Embedding(tokens, outputs)
        nn.init.zeros_(self.effects.weight)

    def forward(self, ids: Tensor) -> Tensor:
        effects = self.effects(ids)
        present = (ids != PADDING).unsqueeze(2).to(effects.dtype)
        return (effects * present).sum(1) / present.sum(1).clamp(min=1).sqrt()
