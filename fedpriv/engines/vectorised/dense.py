"""A trainable tensor of which every client in a block has its own copy."""

import torch
from torch import Tensor
from torch.nn import functional

from fedpriv.engines.convolution import Window
from fedpriv.engines.steps import LinearStep
from fedpriv.engines.vectorised.products import client_linear
from fedpriv.engines.vectorised.updates import DensePiece, Piece


def joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def table_rows(ids: Tensor, table_size: int) -> Tensor:
    """[K, n] ids as rows of the clients' tables laid end to end."""
    return ids + torch.arange(len(ids), device=ids.device)[:, None] * table_size


class Copies:
    """Autograd supplies the gradient. The clients that take a step are always the first k."""

    def __init__(self, start: Tensor, clients: int) -> None:
        self.start = start
        self.values = start.expand(clients, *start.shape).clone(memory_format=torch.contiguous_format)

    def finish(self) -> Piece:
        return DensePiece(self.values.sub_(self.start))


class TappedCopies(Copies):
    """A Linear layer's or an embedding's weight. A step adds straight into it, and builds no gradient."""

    def __init__(self, start: Tensor, clients: int, step: LinearStep) -> None:
        super().__init__(start, clients)
        self._step = step
        self._inputs: list[Tensor] = []

    def forward(self, inputs: Tensor, window: Window | None) -> Tensor:
        if inputs.is_floating_point():
            self._inputs.append(inputs.detach())
            return client_linear(inputs, self.values[: len(inputs)])
        self._inputs.append(table_rows(inputs, len(self.start)))
        return functional.embedding(self._inputs[-1], self.values.flatten(0, 1))

    def learn(self, gradients: list[Tensor], clients: int) -> None:
        values, lr = self._step.decayed(self.values[:clients], self.start), self._step.lr
        if not gradients:
            return
        inputs, gradient = joined(self._inputs, 1), joined(gradients, 1)
        self._inputs = []
        if inputs.is_floating_point():
            values.baddbmm_(gradient.mT, inputs.float(), alpha=-lr)
        else:
            values.flatten(0, 1).index_add_(0, inputs.flatten(), gradient.flatten(0, 1) * -lr)
