"""Runs a model without changing the caller's module or torch's global random state."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import nn

from fedpriv.models.base import explained


def training_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """A deep copy on `device`, in training mode and without gradients."""
    with explained("The model cannot be copied", "remove the attribute that copy.deepcopy fails on"):
        module = copy.deepcopy(model)
    for parameter in module.parameters():
        if not parameter.is_leaf:  # a TorchScript copy's gradients would flow on into the original
            parameter.detach_().requires_grad_()
    module.to(device).train()
    module.zero_grad()
    return module


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's own generator, for random layers other than dropout, and puts it back afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
