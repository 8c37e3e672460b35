"""A small fully convolutional network, which gives each pixel, voxel or time step a class."""

from dataclasses import dataclass

from torch import nn

from fedpriv.core.errors import require
from fedpriv.core.task import TaskSpec
from fedpriv.models.base import ModelSpec

_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_CHANNELS = 16


@dataclass(frozen=True)
class Segmenter(ModelSpec):
    """What `model=auto` is for a segmentation. Each output sees five positions a side."""

    self_contained = True

    def build(self, task: TaskSpec) -> nn.Module:
        require(
            len(task.positions) in _CONVOLUTIONS and not task.vocabulary and task.class_axis == 1,
            "model=auto segments float inputs with their channels first and one to three more axes: give a "
            "network of your own, with model._target_.",
        )
        convolution = _CONVOLUTIONS[len(task.positions)]
        return nn.Sequential(
            convolution(task.input_shape[0], _CHANNELS, 3, padding=1),
            nn.Tanh(),
            convolution(_CHANNELS, _CHANNELS, 3, padding=1),
            nn.Tanh(),
            convolution(_CHANNELS, task.outputs, 1),
        )
