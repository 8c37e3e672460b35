"""DP-SGD (Abadi et al. 2016, arXiv:1607.00133) for a block of clients."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedpriv.accounting.events import Event, Gaussian, PoissonSampled, Repeated
from fedpriv.algorithms.minibatches import Minibatches
from fedpriv.algorithms.normals import standard_normals as standard_normals
from fedpriv.core.randomness import SecretStream
from fedpriv.data.base import ClientBlock

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DpSgd:
    """Record-level DP-SGD as every client runs it in one round (Abadi et al. 2016).

    Protects a record under add/remove adjacency, with sensitivity `clip_norm`, trusting only the device.
    The rate, the step count and the denominator are the same public numbers for every client, so none of
    them depends on how many records a client has.
    """

    clip_norm: float
    noise_multiplier: float
    sample_rate: float
    steps: int
    expected_batch: float

    @property
    def event(self) -> Event:
        return Repeated(self.steps, PoissonSampled(self.sample_rate, Gaussian(self.noise_multiplier)))


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """float32 from float64; 0 where the gradient is not finite, or too large to square in float32."""
    factors = (clip_norm / squared_norms.sqrt()).clamp(max=1.0)
    return factors.where(squared_norms <= float(np.finfo(np.float32).max), 0.0).float()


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


def poisson_steps(block: ClientBlock, streams: list[SecretStream], dpsgd: DpSgd) -> list[Minibatches]:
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
        step = Minibatches(
            np.repeat(pads[:, None], width, axis=1), np.zeros((len(pads), width), np.int32), counts
        )
        real = step.real
        step.rows[real], step.keys[real] = all_rows[drawn], all_keys[drawn]
        steps.append(step)
        first = drawn.stop
    return steps
