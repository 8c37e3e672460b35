"""Ordinary training on the public split, which gives round one its first weights."""

import numpy as np
import torch
from torch import nn

from fedpriv.core.errors import require
from fedpriv.core.progress import progress
from fedpriv.core.randomness import PublicStream
from fedpriv.core.vectors import Layout
from fedpriv.data.base import Examples
from fedpriv.data.lazy import read_batch
from fedpriv.engines.local import LocalModel
from fedpriv.models.base import Loss
from fedpriv.models.own_loss import as_written
from fedpriv.runs.public import PublicSplit


def pretrain(
    model: nn.Module,
    loss: Loss,
    examples: Examples,
    split: PublicSplit,
    device: torch.device,
    stream: PublicStream,
) -> None:
    """Adam with linear learning-rate decay. It changes only the trainable weights, which devices receive."""
    local, count = LocalModel(model, loss, device), len(examples.y)
    generator, cuts = stream.generator(), range(split.batch_size, count, split.batch_size)
    draws = stream.child("transforms").generator()
    steps = split.epochs * (len(cuts) + 1)
    optimiser = torch.optim.Adam(local.parameters, split.lr)
    decay = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    with progress("Pretraining", steps) as advance, local.seeded(stream.seed()), torch.enable_grad():
        for _ in range(split.epochs):
            for rows in np.split(generator.permutation(count), cuts):
                seeds = draws.integers(2**32, size=len(rows))
                x, y = (
                    torch.from_numpy(each).to(device)
                    for each in read_batch(examples.x, examples.y, rows, seeds)
                )
                gradients = local.gradients(as_written(loss)(local.module(x), y).mean())
                for parameter, gradient in zip(local.parameters, gradients, strict=True):
                    parameter.grad = gradient
                optimiser.step()
                decay.step()
                advance(1)
    weights = local.read().cpu()
    require(bool(weights.isfinite().all()), f"Pretraining diverged at public.lr={split.lr}: lower it.")
    Layout.of(model).write(weights, model)
