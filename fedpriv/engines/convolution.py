"""The convolutions of K clients as the groups of one channels-last convolution."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

CONVOLUTIONS = (functional.conv1d, functional.conv2d)

# Copying runs of fewer numbers than this costs more for each run than for its numbers.
_SHORT_RUN = 32


def as_groups(images: Tensor) -> Tensor:
    """[K, n, C, H, W] → [n, K·C, H, W], channels last. What `as_clients` gave comes back without a copy."""
    clients, count, channels, height, width = images.shape
    pixels = images.permute(1, 3, 4, 0, 2).contiguous().view(count, height, width, clients * channels)
    return pixels.permute(0, 3, 1, 2)


def as_clients(grouped: Tensor, clients: int) -> Tensor:
    """[n, K·C, H, W] → a view [K, n, C, H, W]."""
    return grouped.unflatten(1, (clients, -1)).transpose(0, 1)


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution. A one-dimensional one is taken as having a height of 1."""

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    @classmethod
    def of(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> "Window | None":
        """From the arguments of `conv1d` or `conv2d`. `None` if the padding differs between the sides."""
        rank = weight.dim() - 2

        def pair(value: Any, height: int) -> tuple[int, int]:
            values = (value,) if isinstance(value, int) else tuple(value)
            return (height if rank == 1 else values[0], values[-1])

        kernel, dilation = pair(weight.shape[2:], 1), pair(dilation, 1)
        if padding == "same":
            spans = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
            if any(span % 2 for span in spans):
                return None
            padding = [span // 2 for span in spans]
        return cls(kernel, pair(stride, 1), pair(0 if padding == "valid" else padding, 0), dilation, groups)

    def convolve(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[K, n, C, H, W] with weights [K, out, ...] and biases [K, out] → [K, n, out, H', W']."""
        clients = len(images)
        grouped = functional.conv2d(
            as_groups(images),
            weight.reshape(clients * weight.shape[1], -1, *self.kernel),
            None if bias is None else bias.flatten(),
            self.stride,
            self.padding,
            self.dilation,
            self.groups * clients,
        )
        return as_clients(grouped, clients)

    def patches(self, images: Tensor) -> Tensor:
        """[K, n, C, H, W] → [K, n, windows, kernel height · kernel width · C]."""
        clients, count, channels, height, width = images.shape
        top, left = self.padding
        pixels = images.new_zeros(clients, count, height + 2 * top, width + 2 * left, channels)
        pixels[:, :, top : top + height, left : left + width] = images.permute(0, 1, 3, 4, 2)
        strips = self._slide(pixels, 3, 1).permute(0, 1, 3, 2, 5, 4)  # [K, n, W', H, kernel width, C]
        if self.kernel[1] * channels < _SHORT_RUN and self.kernel[0] > 1:
            strips = strips.contiguous()  # now each patch is one run of memory
        return self._slide(strips, 3, 0).permute(0, 1, 3, 2, 6, 4, 5).flatten(4).flatten(2, 3)

    def _slide(self, tensor: Tensor, dim: int, axis: int) -> Tensor:
        gap = self.dilation[axis]
        return tensor.unfold(dim, gap * (self.kernel[axis] - 1) + 1, self.stride[axis])[..., ::gap]
