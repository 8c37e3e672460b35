"""Whether a model or a loss keeps state between calls, which would carry one simulated client's data to the next.

It is tried by behaviour on made-up values, since the state may be a Python number, a list or a closure's cell.
"""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.models.buffers import assign, held_tensors
from fedpriv.models.copies import CPU, jittered, seeded, training_copy
from fedpriv.models.coupling import differ, made_up_targets
from fedpriv.models.own_loss import OwnLoss

_ROWS = 6
_LARGE = 1000.0


def model_keeps_state(model: nn.Module, x: Tensor, derived: list[str]) -> bool:
    """Whether earlier batches change its outputs, other than through the `derived` tensors, which engines reset."""
    others = [x.flip(-1) * _LARGE if x.is_floating_point() else x.flip(-1), torch.ones_like(x), x]

    @torch.no_grad()
    def after(earlier: list[Tensor]) -> Tensor:
        own = training_copy(model, CPU)
        with jittered(own):
            for batch in earlier:
                with contextlib.suppress(Exception), _same_draws():
                    own(batch.clone())
            for name in derived:
                assign(own, name, held_tensors(model)[name])
            with _same_draws():
                return own(x.clone())

    with contextlib.suppress(Exception):
        return differ(after([]), after(others))
    return False


def loss_keeps_state(loss: OwnLoss, outputs: Tensor, targets: Tensor) -> bool:
    """Whether another batch in between changes its gradient. Only the arguments' shapes and types count."""
    if loss.is_stock:
        return False
    shape, generator = (_ROWS, *outputs.shape[1:]), torch.Generator().manual_seed(0)

    def gradient(values: Tensor, labels: Tensor) -> Tensor:
        values = values.clone().requires_grad_()
        with _same_draws(), torch.enable_grad():
            return torch.autograd.grad(loss.of_batch(values.clone(), labels.clone()), values)[0]

    for trial in range(4):
        values, other_values = torch.rand(2, *shape, generator=generator) * 0.9 + 0.05
        labels, other_labels = made_up_targets(targets, shape, trial, generator)
        with contextlib.suppress(Exception):  # these values are outside the loss's domain
            first = gradient(values, labels)
            gradient(other_values, other_labels)
            if differ(first, gradient(values, labels)):
                return True
    return False


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    """A draw from a global generator is no state of the model's."""
    states = np.random.get_state(), random.getstate()
    np.random.seed(0)
    random.seed(0)
    try:
        with seeded(0, CPU):
            yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
