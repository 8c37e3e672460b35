"""Confident GNMax: from the teachers' vote counts to a few noisy labels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fedpriv.accounting.events import Event, Repeated, Together
from fedpriv.core.lazy import torch
from fedpriv.core.randomness import SecretStream
from fedpriv.core.vectors import Arrays, DenseUpdates, Layout, Updates
from fedpriv.mechanisms.bounded import Bounded
from fedpriv.mechanisms.noise.distributions import GaussianNoise
from fedpriv.mechanisms.noise.server_noise import Wrap

COUNTS_SENSITIVITY = math.sqrt(2)
"""A teacher that changes its mind takes one vote from a class and gives it to another."""
TOP_SENSITIVITY = 1.0

_NOISE = GaussianNoise()


@dataclass(frozen=True)
class OneVote:
    """The clipper of ballots: whatever a teacher hands in, it casts at most one vote a query."""

    ballot: Layout
    """One tensor, [queries, classes]."""
    norm = None
    extra = 0

    def bound(self, updates: Updates, norm: float | None) -> Bounded:
        ones = torch.ones_like(updates.squared_norms(), dtype=torch.float32)
        marks = updates.rows(ones, slice(None)).unflatten(1, self.ballot.shapes[0])
        strongest, choice = marks.max(2, keepdim=True)
        votes = torch.zeros_like(marks).scatter_(2, choice, (strongest > 0).float())
        return Bounded(DenseUpdates(votes.flatten(1), self.ballot), ones, ones[:, :0], math.inf)

    def unbound(self, mean: torch.Tensor, norm: float | None, number: int) -> tuple[torch.Tensor, None]:
        return mean, None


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
    pattern = None

    @property
    def std(self) -> float:
        return self.noise_std

    drift = std

    @property
    def participation(self) -> Event:
        answers = Repeated(self.answer_cap, _NOISE.event(self.noise_std, COUNTS_SENSITIVITY))
        if self.threshold is None:
            return Together((answers,))
        return Together(
            (Repeated(self.queries, _NOISE.event(self.threshold_noise_std, TOP_SENSITIVITY)), answers)
        )

    def planned(self, number: int, state: Arrays) -> Event:
        return self.participation

    def first(self, count: int, wrap: Wrap) -> Event:
        return Repeated(count, wrap(self.participation))

    @property
    def signal_to_noise(self) -> float:
        """The most that one user moves all the noised numbers together, in standard deviations."""
        squared = self.answer_cap * (COUNTS_SENSITIVITY / self.noise_std) ** 2
        if self.threshold is not None:
            squared += self.queries * (TOP_SENSITIVITY / self.threshold_noise_std) ** 2
        return math.sqrt(squared)

    def add(
        self, exact: np.ndarray, number: int, state: Arrays, stream: SecretStream
    ) -> tuple[np.ndarray, Arrays, Event]:
        """From the counts, [queries × classes], to a 1 at each answer. The noisy counts stay here."""
        counts = exact.reshape(self.queries, -1)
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
        answers = np.zeros_like(counts)
        answers[chosen, (asked + noise.reshape(asked.shape)).argmax(1)] = 1
        return answers.ravel(), {}, Together((*events, Repeated(self.answer_cap, event)))
