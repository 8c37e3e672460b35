"""What every engine works with: a private copy of the model, the loss, and the data on the device."""

import contextlib

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.core.vectors import Layout
from fedpriv.data.base import ClientBlock
from fedpriv.engines.device_data import DeviceDataCache
from fedpriv.engines.dropout import KeyedDropout
from fedpriv.models.base import Loss
from fedpriv.models.copies import seeded, training_copy


class LocalModel:
    """A copy of the model in training mode. Engines share it; each sets the weights it needs."""

    def __init__(
        self, model: nn.Module, loss: Loss, device: torch.device, precision: str = "float32"
    ) -> None:
        self.module = training_copy(model, device)
        self.loss = loss
        self.precision = precision
        self.device = device
        self.layout = Layout.of(self.module)
        self.parameters = [p for p in self.module.parameters() if p.requires_grad]
        self._buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        self._x, self._y = DeviceDataCache(device), DeviceDataCache(device)

    def inputs(self, block: ClientBlock, rows: np.ndarray) -> Tensor:
        return self._x.take(block.x, rows)

    def targets(self, block: ClientBlock, rows: np.ndarray) -> Tensor:
        return self._y.take(block.y, rows)

    def split(self, vector: Tensor) -> list[Tensor]:
        return list(self.layout.views(vector).values())

    @torch.no_grad()
    def load(self, vector: Tensor) -> None:
        """Sets the weights, and resets the buffers so that none carries anything from client to client."""
        torch._foreach_copy_(list(self.parameters), self.split(vector))
        for name, buffer in self._buffers.items():
            self.module.get_buffer(name).copy_(buffer)

    def read(self) -> Tensor:
        return torch.cat([p.detach().reshape(-1).float() for p in self.parameters])

    def autocast(self) -> torch.autocast:
        """For the model's forward pass only: weights, norms, clipping and noise stay in float32 or above."""
        return torch.autocast(
            self.device.type, torch.bfloat16, self.precision == "bfloat16", cache_enabled=False
        )

    def outputs(self, x: Tensor) -> Tensor:
        if self.precision == "float32":
            return self.module(x)
        with self.autocast():
            outputs = self.module(x)
        return outputs.float() if isinstance(outputs, Tensor) else outputs

    def losses(self, x: Tensor, y: Tensor, keys: Tensor) -> Tensor:
        with KeyedDropout(keys):
            outputs = self.outputs(x)
        return self.loss(outputs, y)

    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        return seeded(seed, self.device)

    def gradients(self, total: Tensor) -> list[Tensor]:
        found = torch.autograd.grad(total, self.parameters, allow_unused=True, materialize_grads=True)
        return [gradient.to_dense() if gradient.is_sparse else gradient for gradient in found]
