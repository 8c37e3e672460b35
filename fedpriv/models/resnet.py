"""A residual network (He et al. 2016) with GroupNorm, which keeps no statistics and mixes no examples."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval
from torch import Tensor, nn

from fedpriv.core.task import TaskSpec
from fedpriv.models.base import ModelSpec, require_images
from fedpriv.models.batchnorm import group_norm


@dataclass(frozen=True)
class ResNet(ModelSpec):
    """Three stages of `blocks` blocks: 1 gives ResNet-8, and 3 gives ResNet-20."""

    self_contained = True

    channels: Annotated[int, Interval(ge=2, le=512)] = 16
    blocks: Annotated[int, Interval(ge=1, le=32)] = 1

    def build(self, task: TaskSpec) -> nn.Module:
        require_images("resnet", task, smallest=4)
        channels = self.channels
        layers: list[nn.Module] = [*_convolution(task.input_shape[0], channels, 3, 1), nn.ReLU()]
        for stride in (1, 2, 2):
            layers.append(ResidualBlock(channels, stride))
            channels *= stride
            layers += [ResidualBlock(channels, 1) for _ in range(self.blocks - 1)]
        return nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, task.outputs)
        )


class ResidualBlock(nn.Module):
    """A stride of 2 halves the sides and doubles the channels."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        outputs = channels * stride
        self.body = nn.Sequential(
            *_convolution(channels, outputs, 3, stride), nn.ReLU(), *_convolution(outputs, outputs, 3, 1)
        )
        self.skip = (
            nn.Identity() if stride == 1 else nn.Sequential(*_convolution(channels, outputs, 1, stride))
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), group_norm(outputs)
