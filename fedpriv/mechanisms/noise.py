"""Noise distributions. The call that draws noise returns the event that describes it.

The samplers work in floating point, so they only approximate the distributions of the proofs.
"""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from fedpriv.accounting import events
from fedpriv.accounting.events import Event
from fedpriv.core.randomness import SecretStream


@runtime_checkable
class RealNoise(Protocol):
    """Added by one party: the server, or a client to its own vector."""

    def event(self, std: float, sensitivity: float) -> Event: ...

    def draw(
        self, size: int, std: float, sensitivity: float, stream: SecretStream
    ) -> tuple[np.ndarray, Event]: ...


@dataclass(frozen=True)
class Shares:
    """Integer noise that many clients add between them, and the integer vector that it hides."""

    std: float
    """Of one client's share."""
    honest: int
    """How many shares the observer is sure not to know."""
    dimension: int
    l2_sensitivity: float


@runtime_checkable
class IntegerNoise(Protocol):
    def sum_event(self, shares: Shares) -> Event: ...

    def draw_share(self, shares: Shares, generator: np.random.Generator) -> tuple[np.ndarray, Event]: ...


@dataclass(frozen=True)
class GaussianNoise:
    def event(self, std: float, sensitivity: float) -> Event:
        return events.Gaussian(std / sensitivity)

    def draw(
        self, size: int, std: float, sensitivity: float, stream: SecretStream
    ) -> tuple[np.ndarray, Event]:
        return stream.generator().normal(0.0, std, size), self.event(std, sensitivity)


@dataclass(frozen=True)
class SkellamNoise:
    """The difference of two Poisson draws. Shares add up to a Skellam variable exactly."""

    def sum_event(self, shares: Shares) -> Event:
        l2 = shares.l2_sensitivity
        return events.Skellam(shares.honest * shares.std**2, l2, min(math.sqrt(shares.dimension) * l2, l2**2))

    def draw_share(self, shares: Shares, generator: np.random.Generator) -> tuple[np.ndarray, Event]:
        plus, minus = generator.poisson(shares.std**2 / 2, (2, shares.dimension))
        return plus - minus, self.sum_event(shares)


@dataclass(frozen=True)
class DiscreteGaussianNoise:
    """Drawn by rejection from a discrete Laplace distribution (Canonne, Kamath and Steinke 2020)."""

    def sum_event(self, shares: Shares) -> Event:
        return events.DiscreteGaussianSum(shares.std, shares.honest, shares.l2_sensitivity, shares.dimension)

    def draw_share(self, shares: Shares, generator: np.random.Generator) -> tuple[np.ndarray, Event]:
        variance, width = shares.std**2, math.floor(shares.std) + 1
        kept, missing = [], shares.dimension
        while missing > 0:
            plus, minus = generator.geometric(-math.expm1(-1 / width), (2, missing * 3 // 2 + 16))
            candidates = plus - minus
            chance = np.exp(-((np.abs(candidates) - variance / width) ** 2) / (2 * variance))
            kept.append(candidates[generator.random(len(candidates)) < chance][:missing])
            missing -= len(kept[-1])
        return np.concatenate(kept), self.sum_event(shares)
