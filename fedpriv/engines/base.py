"""What a client trainer is given and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from fedpriv.accounting.events import Event, Gaussian, PoissonSampled, Repeated
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import Updates
from fedpriv.data.base import ClientBlock

Loss = Callable[[Tensor, Tensor], Tensor]
"""Model outputs [B, ...] and targets [B, ...] → the loss of each example, [B]."""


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


@dataclass(frozen=True)
class Trained:
    updates: Updates
    """Trained weights minus the given ones, in the order of the block's clients."""
    losses: Tensor
    """[K] mean training loss, NaN where there is none. A diagnostic: it never leaves a device."""
    event: Event | None = None
    """The record-level noise that was drawn for each of these clients."""
    failures: dict[int, str] = field(default_factory=dict)
    """Clients whose training raised, and the error. Their updates are zero. A diagnostic too."""


class Trainer(Protocol):
    """Trains clients from the same weights. No client's data or failure affects another's update."""

    @property
    def description(self) -> str:
        """One line that says which path runs, and why when it is a fallback."""

    def blocks(self, sizes: np.ndarray) -> list[np.ndarray]:
        """Split clients of these sizes into the blocks to train together, as positions in `sizes`.

        In such a block, each client's training takes the form that it would take alone.
        """

    def train(
        self, weights: Tensor, block: ClientBlock, public: PublicStream, secret: SecretStream
    ) -> Trained:
        """The streams are the round's. What a client draws depends on them and on its id, not on its block."""
