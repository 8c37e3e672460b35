"""The server's noise over all the rounds of a phase."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from fedpriv.accounting.events import Event, Repeated, Together
from fedpriv.core.randomness import SecretStream
from fedpriv.core.vectors import Arrays
from fedpriv.mechanisms.noise.spending import EvenSpending

if TYPE_CHECKING:
    from fedpriv.mechanisms.noise.distributions import RealNoise

Wrap = Callable[[Event], Event]
"""From a round's event to what it is charged as, such as that event on a secret sample."""


class ParticipationPattern(NamedTuple):
    """The limits on a client's participations that an analysis rests on."""

    gap: int
    most: int

    def allows(self, number: int, earlier: Collection[int]) -> bool:
        return len(earlier) < self.most and all(abs(number - other) >= self.gap for other in earlier)


class ServerNoise(Protocol):
    @property
    def pattern(self) -> ParticipationPattern | None:
        """Set where its events cover all of a client's participations at once, so that everyone pays them."""

    @property
    def std(self) -> float:
        """Of the noise on one coordinate in a typical round."""

    @property
    def drift(self) -> float:
        """The std of one coordinate's noise, summed over all the rounds."""

    @property
    def participation(self) -> Event:
        """The most that taking part once can cost."""

    def planned(self, number: int, state: Arrays) -> Event: ...

    def first(self, count: int, wrap: Wrap) -> Event:
        """The first `count` rounds together."""

    def add(
        self, exact: np.ndarray, number: int, state: Arrays, stream: SecretStream
    ) -> tuple[np.ndarray, Arrays, Event]:
        """The noisy sum, changes to the state, and the noise that was drawn."""


@dataclass(frozen=True)
class IndependentNoise:
    """Fresh noise in each round."""

    noise: "RealNoise"
    noise_multiplier: float
    sensitivity: float
    spending: EvenSpending
    rounds: int

    pattern = None

    @property
    def std(self) -> float:
        return self.drift / math.sqrt(self.rounds)

    @property
    def drift(self) -> float:
        factors = self.spending.planned(self.rounds, self.rounds)
        return (
            self.noise.spread * self.noise_multiplier * math.sqrt(sum(f**2 * n for f, n in factors.items()))
        )

    @property
    def participation(self) -> Event:
        return self._event(self.spending.least)

    def planned(self, number: int, state: Arrays) -> Event:
        return self._event(self.spending.factor(number, self.rounds, state))

    def first(self, count: int, wrap: Wrap) -> Event:
        factors = self.spending.planned(count, self.rounds)
        return Together(
            tuple(Repeated(times, wrap(self._event(factor))) for factor, times in factors.items())
        )

    def add(
        self, exact: np.ndarray, number: int, state: Arrays, stream: SecretStream
    ) -> tuple[np.ndarray, Arrays, Event]:
        scale = self.noise_multiplier * self.spending.factor(number, self.rounds, state)
        noise, event = self.noise.draw(len(exact), scale, self.sensitivity, stream)
        noisy = exact + noise
        return (
            noisy,
            self.spending.observe(noisy, scale * self.noise.spread, number, self.rounds, state),
            event,
        )

    def _event(self, factor: float) -> Event:
        return self.noise.event(self.noise_multiplier * factor, self.sensitivity)
