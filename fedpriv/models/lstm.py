"""An LSTM over characters or words, for next-token prediction or one label a text, or over a time series."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn

from fedpriv.core.task import PADDING, TaskSpec
from fedpriv.models.base import ModelSpec, is_series, require_sequences, token_count


@dataclass(frozen=True)
class Lstm(ModelSpec):
    self_contained = True

    embedding: Annotated[int, Interval(ge=1, le=4096)] = 16
    width: Annotated[int, Interval(ge=1, le=4096)] = 64
    depth: Annotated[int, Interval(ge=1, le=16)] = 1

    def build(self, task: TaskSpec) -> nn.Module:
        require_sequences("lstm", task)
        return SeriesLstm(self, task) if is_series(task) else LstmNetwork(self, task)


class LstmLayer(nn.Module):
    """`nn.LSTM` written with `nn.Linear`, since its fused kernel works with neither Opacus nor vmap."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(inputs, 4 * width)
        self.from_state = nn.Linear(width, 4 * width, bias=False)
        nn.init.ones_(self.from_input.bias[width : 2 * width])  # the forget gate starts open

    def forward(self, sequence: Tensor) -> Tensor:
        state = cell = sequence.new_zeros(len(sequence), self.from_state.in_features)
        states = []
        for step in self.from_input(sequence).unbind(1):
            write, keep, candidate, show = (step + self.from_state(state)).chunk(4, dim=1)
            cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
            state = show.sigmoid() * cell.tanh()
            states.append(state)
        return torch.stack(states, dim=1)


class LstmNetwork(nn.Module):
    def __init__(self, spec: Lstm, task: TaskSpec) -> None:
        super().__init__()
        self.local_lr = 0.1 if task.kind == "regression" else 1.0  # the default train.lr
        self.every_position = task.kind == "next_token"
        self.embedding = nn.Embedding(token_count(task), spec.embedding)
        inputs = [spec.embedding] + [spec.width] * (spec.depth - 1)
        self.layers = nn.Sequential(*(LstmLayer(size, spec.width) for size in inputs))
        self.head = nn.Linear(spec.width, task.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        states = self.layers(self.embedding(ids))
        return self.head(states if self.every_position else mean_over_tokens(states, ids))


class SeriesLstm(nn.Module):
    """Reads [steps, channels], and predicts from the mean of its states and from the last."""

    def __init__(self, spec: Lstm, task: TaskSpec) -> None:
        super().__init__()
        inputs = [task.input_shape[1]] + [spec.width] * (spec.depth - 1)
        self.layers = nn.Sequential(*(LstmLayer(size, spec.width) for size in inputs))
        self.head = nn.Linear(2 * spec.width, task.outputs)

    def forward(self, series: Tensor) -> Tensor:
        states = self.layers(series)
        return self.head(torch.cat([states.mean(1), states[:, -1]], dim=1))


def mean_over_tokens(states: Tensor, ids: Tensor) -> Tensor:
    """[B, T, n] → [B, n], leaving out the padding."""
    present = (ids != PADDING).unsqueeze(2).to(states.dtype)
    return (states * present).sum(1) / present.sum(1).clamp(min=1)
