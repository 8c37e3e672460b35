"""DP-SGD for a block of clients: the sampling, the noise and the step, which every engine shares.

An engine only supplies sums of clipped per-example gradients. All of them therefore draw the same minibatches
and the same noise, and this module alone emits the privacy event.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedpriv.algorithms import dpsgd as algorithm
from fedpriv.algorithms.dpsgd import DpSgd, poisson_steps
from fedpriv.algorithms.minibatches import Minibatches
from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import DenseUpdates
from fedpriv.data.base import ClientBlock
from fedpriv.engines.base import Trained
from fedpriv.engines.feed import to_device
from fedpriv.engines.local import LocalModel


class ClippedGradients(Protocol):
    """An engine of DP-SGD."""

    def blocks(self, sizes: np.ndarray, sample_rate: float) -> list[np.ndarray]: ...

    def add(
        self, sums: Tensor, weights: Tensor, block: ClientBlock, step: Minibatches, clip_norm: float
    ) -> Tensor:
        """Adds to `sums` [k, d] each client's clipped gradients at its `weights` [k, d]; returns losses [k].

        An example whose gradient is not finite, or that makes the model raise, adds nothing.
        """


@dataclass
class DpSgdTrainer:
    """Runs `DpSgd` on every client of a block, with or without data, and reports its event."""

    local: LocalModel
    settings: LocalTraining
    dpsgd: DpSgd
    engine: ClippedGradients
    description: str

    def blocks(self, sizes: np.ndarray) -> list[np.ndarray]:
        return self.engine.blocks(sizes, self.dpsgd.sample_rate)

    @torch.enable_grad()
    def train(
        self, weights: Tensor, block: ClientBlock, public: PublicStream, secret: SecretStream
    ) -> Trained:
        dpsgd, settings, device = self.dpsgd, self.settings, self.local.device
        weights = weights.detach().to(device)
        streams = [secret.child("dpsgd", client) for client in block.clients]
        generators = [stream.generator() for stream in streams]
        noise_std = dpsgd.noise_multiplier * dpsgd.clip_norm
        current = weights.repeat(len(streams), 1)
        losses, seen = weights.new_zeros(len(streams)), np.zeros(len(streams), np.float32)
        for step in poisson_steps(block, streams, dpsgd) if streams else ():
            sums = algorithm.standard_normals(generators, len(weights), device).mul_(noise_std)
            if step.counts.any():
                losses += self.engine.add(sums, current, block, step, dpsgd.clip_norm)
                seen += step.counts
            if settings.proximal:
                current.lerp_(weights, settings.pull)
            current.add_(sums, alpha=-settings.learning_rate / dpsgd.expected_batch)
        updates = DenseUpdates(current.sub_(weights), self.local.layout)
        return Trained(updates, losses / to_device(seen, device), dpsgd.event)
