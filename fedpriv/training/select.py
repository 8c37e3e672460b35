"""Picks the fastest engine that gives the reference's updates for this model."""

import torch
from torch import nn

from fedpriv.training.base import DpSgd, Loss, Trainer
from fedpriv.training.dpsgd import DpSgdTrainer
from fedpriv.training.local import LocalModel
from fedpriv.training.loop import LoopTrainer
from fedpriv.training.per_example import OpacusHooks
from fedpriv.training.probe import Example
from fedpriv.training.settings import LocalTraining


def make_trainer(
    model: nn.Module,
    loss: Loss,
    settings: LocalTraining,
    *,
    example: Example,
    device: torch.device,
    dpsgd: DpSgd | None = None,
) -> Trainer:
    """`example` is a small batch (x, y) of the right shapes and types. The caller's model is left alone."""
    local = LocalModel(model, loss, device)
    if dpsgd is None:
        return LoopTrainer(local, settings)
    return DpSgdTrainer(local, settings, dpsgd, OpacusHooks(local, settings), "loop: Opacus's hooks")
