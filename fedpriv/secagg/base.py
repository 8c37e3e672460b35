"""What a summation is: a client half and a server half, which talk through any transport."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Protocol

import numpy as np
from annotated_types import Interval

from fedpriv.core.bounds import FractionOrZero, Positive
from fedpriv.core.capabilities import Capability, Component


@dataclass(frozen=True)
class Question:
    """One stage, as some clients see it."""

    stage: str
    clients: np.ndarray
    personal: Mapping[int, bytes] = field(default_factory=dict)
    memory: MutableMapping[int, bytes] = field(default_factory=dict)
    """What each client keeps between the stages of a round."""
    context: bytes = b""


@dataclass(frozen=True)
class Answer:
    """What some clients say in one stage: the sum of their vectors, or a protocol message each."""

    clients: np.ndarray
    total: np.ndarray | None = None
    personal: Mapping[int, bytes] = field(default_factory=dict)


Exchange = Callable[[str, np.ndarray, Mapping[int, bytes]], Iterator[Answer]]
"""Sends a stage to these clients, with a message for each if there is one, and yields the answers."""

Vectors = Callable[[bool], Iterator[tuple[np.ndarray, np.ndarray]]]
"""Computes the query for a request, and yields (some clients, their rows), or their sums if passed True."""


@dataclass(frozen=True)
class SumTerms:
    length: int
    bits: int | None
    min_survivors: int
    """With fewer, the server must learn nothing."""
    insist: bool
    """Whether the sum of whoever answers must be had, however few they are. A secret sample needs this: if a
    round could fail for want of one client, that client would move the result by more than one clip norm."""
    min_masked: int = 1
    """The fewest clients among whom a masking protocol goes on. A device's owner may raise it."""


class Summation(Protocol):
    @property
    def terms(self) -> SumTerms: ...

    @property
    def vector_stage(self) -> str:
        """The stage that carries the broadcast out and the vectors back."""

    @property
    def stages(self) -> tuple[str, ...]: ...

    def answer(self, question: Question, vectors: Vectors) -> Answer:
        """The client half."""

    def collect(self, cohort: np.ndarray, context: bytes, exchange: Exchange) -> np.ndarray | None:
        """The server half: the sum of those who survived, or `None` if it was abandoned unseen."""


@dataclass(frozen=True, kw_only=True)
class Aggregation(Component):
    """A component of the `secagg` group."""

    bits: Annotated[int, Interval(ge=4, le=64)] | None = None
    dropout: FractionOrZero | None = None
    collusion: FractionOrZero = 0.05
    max_norm: Positive = 64.0

    modular: ClassVar[bool] = True
    masked: ClassVar[bool] = False
    """Whether the server really sees nothing but the sum. Each client then learns of others in its cohort."""

    @property
    def provides(self) -> Capability:
        return Capability.MODULAR_SUM if self.modular else Capability.EXACT_FLOAT_SUM

    def tolerated_dropout(self, chance: float, cohort: int) -> float:
        """The default for `dropout`: three standard deviations above the simulated chance, and at least 0.1."""
        return round(min(max(0.1, chance + 3 * math.sqrt(chance * (1 - chance) / cohort)), 0.9), 3)

    def colluders(self, cohort: int) -> int:
        """Never none: any client knows its own share of the noise, and sees the model."""
        return max(1, math.floor(self.collusion * cohort + 1e-9))

    def summation(self, terms: SumTerms, expected_cohort: int) -> Summation:
        raise NotImplementedError
