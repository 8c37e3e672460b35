"""How the budget is spread over the rounds: a factor on each round's central noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedpriv.core.checks import between

State = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Even:
    uneven: ClassVar[bool] = False
    filtered: ClassVar[bool] = False
    """Whether the factors depend on what the run releases, so that only a privacy filter bounds the cost."""

    @property
    def least(self) -> float:
        return 1.0

    def factor(self, number: int, rounds: int, state: State) -> float:
        return 1.0

    def planned(self, count: int, rounds: int) -> dict[float, int]:
        """How many of the first `count` rounds have each factor."""
        return {1.0: count}

    def observe(self, noisy: np.ndarray, std: float, number: int, rounds: int, state: State) -> State:
        """Changes to the state, from a round's released sum."""
        return {}


@dataclass(frozen=True)
class Scheduled(Even):
    """The noise moves geometrically, in equal stages fixed beforehand, to `ratio` times its first value."""

    ratio: float = 0.5
    stages: int = 4

    uneven = True

    def __post_init__(self) -> None:
        between("spending.ratio", self.ratio, 0.01, 100)
        between("spending.stages", self.stages, 2, 32)

    @property
    def least(self) -> float:
        return min(1.0, self.ratio)

    def factor(self, number: int, rounds: int, state: State) -> float:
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
class Adaptive(Even):
    """Spends little while the released sums stand out from their noise, and more once they do not, in the
    manner of DP-AGD (Lee and Kifer 2018). It looks at released values only.

    The run stops under a Rényi filter at one order chosen before round one (Feldman and Zrnic 2021). The
    guarantee is the filter's cap, however little of it a particular run used.
    """

    start: float = 1.5
    floor: float = 0.5

    uneven = True
    filtered = True
    _STEP: ClassVar[float] = 0.97

    def __post_init__(self) -> None:
        between("spending.start", self.start, 1, 10)
        between("spending.floor", self.floor, 0.1, 1)

    @property
    def least(self) -> float:
        return self.floor

    def factor(self, number: int, rounds: int, state: State) -> float:
        return max(self.floor, self.start * self._STEP ** int(state.get("server.spending_steps", 0)))

    def observe(self, noisy: np.ndarray, std: float, number: int, rounds: int, state: State) -> State:
        factor = self.factor(number, rounds, state)
        used = float(state.get("server.spending_used", 0.0)) + factor**-2  # in rounds of even spending
        drowned = float(np.square(noisy).mean()) / std**2 - 1 < 2 * math.sqrt(2 / len(noisy))
        would_last = (rounds - number) * (factor * self._STEP) ** -2 <= rounds - used
        steps = int(state.get("server.spending_steps", 0)) + (drowned and would_last)
        return {"server.spending_steps": np.array(steps), "server.spending_used": np.array(used)}
