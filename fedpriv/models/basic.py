"""Small networks on float features, as plain sequences of stock layers that the fast trainers recognise."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval
from torch import Tensor, nn

from fedpriv.core.task import TaskSpec
from fedpriv.models.base import ModelSpec, is_series, require_features, require_images
from fedpriv.models.frozen import zero_head

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_SERIES_MAP_STEPS = 32
_CNN_MAP_SIDE = 14
"""The first convolution's stride brings any image to about this many pixels a side."""


@dataclass(frozen=True)
class Linear(ModelSpec):
    """Logistic or linear regression, starting from zero."""

    self_contained = True

    def build(self, task: TaskSpec) -> nn.Module:
        require_features("linear", task)
        return nn.Sequential(nn.Flatten(), zero_head(math.prod(task.input_shape), task.outputs))


@dataclass(frozen=True)
class Mlp(ModelSpec):
    self_contained = True

    width: Annotated[int, Interval(ge=1, le=16_384)] = 128
    depth: Annotated[int, Interval(ge=1, le=64)] = 1
    activation: Literal["tanh", "relu"] = "tanh"

    def build(self, task: TaskSpec) -> nn.Module:
        require_features("mlp", task)
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs in [math.prod(task.input_shape)] + [self.width] * (self.depth - 1):
            layers += [nn.Linear(inputs, self.width), _ACTIVATIONS[self.activation]()]
        return nn.Sequential(*layers, nn.Linear(self.width, task.outputs))


class ChannelsFirst(nn.Module):
    """[B, steps, channels] → [B, channels, steps]."""

    def forward(self, series: Tensor) -> Tensor:
        return series.transpose(1, 2)


@dataclass(frozen=True)
class Cnn(ModelSpec):
    """Two convolutions and two dense layers: 26,010 weights on 28×28 grey images of ten classes."""

    self_contained = True

    channels: Annotated[int, Interval(ge=1, le=1024)] = 16
    width: Annotated[int, Interval(ge=1, le=16_384)] = 32
    activation: Literal["tanh", "relu"] = "tanh"

    def build(self, task: TaskSpec) -> nn.Module:
        if is_series(task):
            return self._for_series(task)
        require_images("cnn", task, smallest=7, other=", or time series of steps × channels")
        colours, *sides = task.input_shape
        stride = max(1, round(min(sides) / _CNN_MAP_SIDE))
        kernel = 4 * stride if stride > 1 else 5
        padding = (kernel - stride) // 2
        first_map = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        last_map = [(side - 5) // 2 for side in first_map]
        activation = _ACTIVATIONS[self.activation]
        return nn.Sequential(
            nn.Conv2d(colours, self.channels, kernel, stride, padding),
            activation(),
            nn.MaxPool2d(2, 1),
            nn.Conv2d(self.channels, 2 * self.channels, 4, 2),
            activation(),
            nn.MaxPool2d(2, 1),
            nn.Flatten(),
            nn.Linear(2 * self.channels * math.prod(last_map), self.width),
            activation(),
            nn.Linear(self.width, task.outputs),
        )

    def _for_series(self, task: TaskSpec) -> nn.Module:
        """The same along time. The first stride brings a long series to about `_SERIES_MAP_STEPS` steps."""
        steps, activation = task.input_shape[0], _ACTIVATIONS[self.activation]
        stride = max(1, round(steps / _SERIES_MAP_STEPS))
        first_map = (steps - 1) // stride + 1
        return nn.Sequential(
            ChannelsFirst(),
            nn.Conv1d(task.input_shape[1], self.channels, 4 * stride + 1, stride, 2 * stride),
            activation(),
            nn.Conv1d(self.channels, 2 * self.channels, 5, 2, 2),
            activation(),
            nn.Flatten(),
            nn.Linear(2 * self.channels * ((first_map + 1) // 2), self.width),
            activation(),
            nn.Linear(self.width, task.outputs),
        )
