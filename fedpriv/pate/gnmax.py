"""Confident GNMax: from the teachers' vote counts to a few noisy labels."""

import math
from dataclasses import dataclass

import numpy as np

from fedpriv.accounting.events import Event, Repeated
from fedpriv.core.randomness import SecretStream
from fedpriv.mechanisms.noise.distributions import GaussianNoise

COUNTS_SENSITIVITY = math.sqrt(2)
"""A teacher that changes its mind takes one vote from a class and gives it to another."""
TOP_SENSITIVITY = 1.0

_NOISE = GaussianNoise()


@dataclass(frozen=True)
class Answers:
    queries: np.ndarray
    """Which queries were answered, in order."""
    labels: np.ndarray
    events: tuple[Event, ...]


@dataclass(frozen=True)
class ConfidentGnMax:
    """Answers a query with the noisy plurality, if its noisy top count passes a threshold (Papernot et al. 2018).

    Protects a user under replace-one adjacency: a user feeds one teacher, who casts at most one vote a query.
    That moves a query's counts by at most √2 in L2 norm, and its top count by at most 1. The server is trusted
    with the exact counts. Every query pays for the threshold and the whole cap of answers is paid for, so the
    events never depend on the votes.
    """

    queries: int
    answer_cap: int
    noise_std: float
    """On each count, in votes."""
    threshold: float | None
    """In votes. `None` answers the first `answer_cap` queries."""
    threshold_noise_std: float

    @property
    def events(self) -> tuple[Event, ...]:
        answers = Repeated(self.answer_cap, _NOISE.event(self.noise_std, COUNTS_SENSITIVITY))
        if self.threshold is None:
            return (answers,)
        return Repeated(self.queries, _NOISE.event(self.threshold_noise_std, TOP_SENSITIVITY)), answers

    @property
    def signal_to_noise(self) -> float:
        """The most that one user moves all the noised numbers together, in standard deviations."""
        squared = self.answer_cap * (COUNTS_SENSITIVITY / self.noise_std) ** 2
        if self.threshold is not None:
            squared += self.queries * (TOP_SENSITIVITY / self.threshold_noise_std) ** 2
        return math.sqrt(squared)

    def release(self, counts: np.ndarray, stream: SecretStream) -> Answers:
        """`counts` is [queries, classes]. The noisy counts stay here."""
        chosen, events = np.arange(len(counts)), []
        if self.threshold is not None:
            noise, event = _NOISE.draw(
                len(counts), self.threshold_noise_std, TOP_SENSITIVITY, stream.child("threshold")
            )
            chosen = np.flatnonzero(counts.max(1) + noise >= self.threshold)
            events.append(Repeated(len(counts), event))
        chosen = chosen[: self.answer_cap]
        asked = counts[chosen]
        noise, event = _NOISE.draw(asked.size, self.noise_std, COUNTS_SENSITIVITY, stream.child("answers"))
        labels = (asked + noise.reshape(asked.shape)).argmax(1)
        return Answers(chosen, labels, (*events, Repeated(self.answer_cap, event)))
