"""DP-SGD for a block of clients: the sampling, the noise and the step, which every engine shares.

An engine only supplies sums of clipped per-example gradients. All of them therefore draw the same minibatches
and the same noise, and this module alone emits the privacy event.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import DenseUpdates
from fedpriv.data.base import ClientBlock
from fedpriv.engines.base import DpSgd, Trained
from fedpriv.engines.batches import Step
from fedpriv.engines.feed import to_device
from fedpriv.engines.local import LocalModel
from fedpriv.engines.normals import standard_normals


class ClippedGradients(Protocol):
    """An engine of DP-SGD."""

    def blocks(self, sizes: np.ndarray, sample_rate: float) -> list[np.ndarray]: ...

    def add(self, sums: Tensor, weights: Tensor, block: ClientBlock, step: Step, clip_norm: float) -> Tensor:
        """Adds to `sums` [k, d] each client's clipped gradients at its `weights` [k, d]; returns losses [k].

        An example whose gradient is not finite, or that makes the model raise, adds nothing.
        """


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """float32 from float64; 0 where the gradient is not finite, or too large to square in float32."""
    factors = (clip_norm / squared_norms.sqrt()).clamp(max=1.0)
    return torch.where(squared_norms <= torch.finfo(torch.float32).max, factors, 0.0).float()


def poisson_trials(generator: np.random.Generator, trials: int, rate: float) -> np.ndarray:
    """Which of so many independent coins come up. It draws the gaps, so the cost follows the successes."""
    found, last = [np.empty(0, np.int64)], -1
    while last < trials - 1:
        expected = (trials - 1 - last) * rate
        gaps = generator.geometric(rate, int(expected + 3 * math.sqrt(expected)) + 1)
        found.append(last + np.cumsum(np.minimum(gaps, trials + 1)))
        last = int(found[-1][-1])
    successes = np.concatenate(found)
    return successes[: np.searchsorted(successes, trials)]


def poisson_steps(block: ClientBlock, streams: list[SecretStream], dpsgd: DpSgd) -> list[Step]:
    """Every client's minibatches, in the block's order. A client with no examples pads with row 0.

    The dropout keys are secret too. Public masks would go by position in the minibatch, and one record
    more would then change the gradients of all those after it.
    """
    rows, keys, slots = [], [], []
    pads = np.zeros(len(streams), np.int64)
    for index, (start, size) in enumerate(zip(block.starts.tolist(), block.sizes.tolist(), strict=True)):
        generator = streams[index].child("minibatches").generator()
        when, position = np.divmod(
            poisson_trials(generator, size * dpsgd.steps, dpsgd.sample_rate), size or 1
        )
        rows.append(block.rows[start + position])
        keys.append(generator.bit_generator.random_raw(len(position)).astype(np.int32))
        slots.append(when * len(streams) + index)
        pads[index] = block.rows[start] if size else 0
    slot = np.concatenate(slots)
    by_step = np.argsort(slot, kind="stable")
    all_rows, all_keys = np.concatenate(rows)[by_step], np.concatenate(keys)[by_step]
    steps, first = [], 0
    for counts in np.bincount(slot, minlength=dpsgd.steps * len(streams)).reshape(dpsgd.steps, -1):
        width, drawn = int(counts.max()), slice(first, first + int(counts.sum()))
        step = Step(np.repeat(pads[:, None], width, axis=1), np.zeros((len(pads), width), np.int32), counts)
        real = step.real
        step.rows[real], step.keys[real] = all_rows[drawn], all_keys[drawn]
        steps.append(step)
        first = drawn.stop
    return steps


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
            sums = standard_normals(generators, len(weights), device).mul_(noise_std)
            if step.counts.any():
                losses += self.engine.add(sums, current, block, step, dpsgd.clip_norm)
                seen += step.counts
            if settings.proximal:
                current.lerp_(weights, settings.pull)
            current.add_(sums, alpha=-settings.rate / dpsgd.expected_batch)
        updates = DenseUpdates(current.sub_(weights), self.local.layout)
        return Trained(updates, losses / to_device(seen, device), dpsgd.event)
