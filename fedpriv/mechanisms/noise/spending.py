"""How the budget is spread over the rounds: a factor on each round's central noise."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from annotated_types import Interval

from fedpriv.core.capabilities import Capability, Component, Need
from fedpriv.core.vectors import Arrays


@dataclass(frozen=True)
class EvenSpending(Component):
    provides = Capability.EVEN_SPENDING
    filtered: ClassVar[bool] = False
    """Whether the factors depend on what the run releases, so that only a privacy filter bounds the cost."""

    @property
    def least(self) -> float:
        return 1.0

    def factor(self, number: int, rounds: int, state: Arrays) -> float:
        return 1.0

    def planned(self, count: int, rounds: int) -> dict[float, int]:
        """How many of the first `count` rounds have each factor."""
        return {1.0: count}

    def observe(self, noisy: np.ndarray, std: float, number: int, rounds: int, state: Arrays) -> Arrays:
        """Changes to the state, from a round's released sum."""
        return {}


@dataclass(frozen=True)
class _UnevenSpending(EvenSpending):
    provides = Capability(0)

    def needs(self) -> Iterable[Need]:
        yield Need(
            Capability.SECRET_SAMPLE | Capability.UNPROTECTED,
            "spending={spending} needs every user to pay for every round: use privacy=central with "
            "sampler=poisson or fixed, or spending=even.",
        )
        if self.filtered:
            yield Need(
                Capability.NO_DPSGD,
                "spending={spending} stops at a round that depends on the data, which DP-SGD's account does not "
                "cover: use spending=even or schedule.",
            )


@dataclass(frozen=True)
class ScheduledSpending(_UnevenSpending):
    """The noise moves geometrically, in equal stages fixed beforehand, to `ratio` times its first value."""

    ratio: Annotated[float, Interval(ge=0.01, le=100)] = 0.5
    stages: Annotated[int, Interval(ge=2, le=32)] = 4

    @property
    def least(self) -> float:
        return min(1.0, self.ratio)

    def factor(self, number: int, rounds: int, state: Arrays) -> float:
        return self._of_stage((number - 1) * self.stages // rounds)

    def planned(self, count: int, rounds: int) -> dict[float, int]:
        starts = [min(count, -(-stage * rounds // self.stages)) for stage in range(self.stages + 1)]
        found: dict[float, int] = {}
        for stage, length in enumerate(np.diff(starts).tolist()):
            if length:
                found[self._of_stage(stage)] = found.get(self._of_stage(stage), 0) + length
        return found

    def _of_stage(self, stage: int) -> float:
        return float(self.ratio ** (stage / (self.stages - 1)))


@dataclass(frozen=True)
class AdaptiveSpending(_UnevenSpending):
    """Spends little while the released sums stand out from their noise, and more once they do not, in the
    manner of DP-AGD (Lee and Kifer 2018). It looks at released values only.

    The run stops under a Rényi filter at one order chosen before round one (Feldman and Zrnic 2021). The
    guarantee is the filter's cap, however little of it a particular run used.
    """

    start: Annotated[float, Interval(ge=1, le=10)] = 1.5
    floor: Annotated[float, Interval(ge=0.1, le=1)] = 0.5

    filtered = True
    _STEP: ClassVar[float] = 0.97

    @property
    def least(self) -> float:
        return self.floor

    def factor(self, number: int, rounds: int, state: Arrays) -> float:
        return max(self.floor, self.start * self._STEP ** int(state.get("server.spending_steps", 0)))

    def observe(self, noisy: np.ndarray, std: float, number: int, rounds: int, state: Arrays) -> Arrays:
        factor = self.factor(number, rounds, state)
        used = float(state.get("server.spending_used", 0.0)) + factor**-2  # in rounds of even spending
        drowned = float(np.square(noisy).mean()) / std**2 - 1 < 2 * math.sqrt(2 / len(noisy))
        would_last = (rounds - number) * (factor * self._STEP) ** -2 <= rounds - used
        steps = int(state.get("server.spending_steps", 0)) + (drowned and would_last)
        return {"server.spending_steps": np.array(steps), "server.spending_used": np.array(used)}
