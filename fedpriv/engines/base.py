"""What a client trainer is given and what it returns."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from fedpriv.accounting.events import Event
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import Updates
from fedpriv.data.base import ClientBlock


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

    def at_rate(self, lr: float) -> "Trainer":
        """The same engine, with another learning rate."""

    def blocks(self, sizes: np.ndarray) -> list[np.ndarray]:
        """Split clients of these sizes into the blocks to train together, as positions in `sizes`.

        In such a block, each client's training takes the form that it would take alone.
        """

    def train(
        self, weights: Tensor, block: ClientBlock, public: PublicStream, secret: SecretStream
    ) -> Trained:
        """The streams are the round's. What a client draws depends on them and on its id, not on its block."""
