"""What every engine works with: a private copy of the model, the loss, and the data on the device."""

import contextlib
import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.errors import InputError
from fedpriv.core.vectors import Layout
from fedpriv.data.base import ClientBlock
from fedpriv.engines.base import Loss
from fedpriv.engines.dropout import KeyedDropout
from fedpriv.engines.feed import Feed


class LocalModel:
    """A copy of the model in training mode. Engines take turns with it; each sets the weights it needs."""

    def __init__(self, model: nn.Module, loss: Loss, device: torch.device) -> None:
        try:
            self.module = copy.deepcopy(model)
        except Exception as error:
            raise InputError(
                f"The model cannot be copied ({brief(error)}): "
                "remove the attribute that copy.deepcopy fails on."
            ) from error
        for parameter in self.module.parameters():
            if not parameter.is_leaf:  # a TorchScript copy's gradients would flow on into the original
                parameter.detach_().requires_grad_()
        self.module.to(device).train()
        self.module.zero_grad()
        self.loss = loss
        self.device = device
        self.layout = Layout.of(self.module)
        self.parameters = [p for p in self.module.parameters() if p.requires_grad]
        self._buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        self._x, self._y = Feed(device), Feed(device)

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

    def outputs(self, x: Tensor, settings: LocalTraining) -> Tensor:
        if settings.precision == "float32":
            return self.module(x)
        with settings.autocast(self.device):
            outputs = self.module(x)
        return outputs.float() if isinstance(outputs, Tensor) else outputs

    def losses(self, x: Tensor, y: Tensor, keys: Tensor, settings: LocalTraining) -> Tensor:
        with KeyedDropout(keys):
            outputs = self.outputs(x, settings)
        return self.loss(outputs, y)

    def gradients(self, total: Tensor) -> list[Tensor]:
        found = torch.autograd.grad(total, self.parameters, allow_unused=True, materialize_grads=True)
        return [gradient.to_dense() if gradient.is_sparse else gradient for gradient in found]

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds torch's own generator, for random layers other than dropout, and puts it back afterwards."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield


def brief(error: BaseException) -> str:
    """The kind of an error and the start of its text, on one line."""
    text = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return f"{type(error).__name__}: {text[:157] + '...' if len(text) > 160 else text}"
