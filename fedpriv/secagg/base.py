"""What a summation is: a client half and a server half, which talk through any transport."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np

from fedpriv.core.checks import between, fraction, positive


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
"""Trains the clients of a request, and yields (some clients, their rows), or their sums if passed True."""


@dataclass(frozen=True)
class SumTerms:
    length: int
    bits: int | None
    min_survivors: int
    """With fewer, the server must learn nothing."""
    insist: bool
    """Whether the sum of whoever answers must be had, however few they are. A secret sample needs this: if a
    round could fail for want of one client, that client would move the result by more than one clip norm."""


class Summation(Protocol):
    @property
    def terms(self) -> SumTerms: ...

    @property
    def training_stage(self) -> str:
        """The stage that carries the model out and the vectors back."""

    def answer(self, question: Question, vectors: Vectors) -> Answer:
        """The client half."""

    def collect(self, cohort: np.ndarray, context: bytes, exchange: Exchange) -> np.ndarray | None:
        """The server half: the sum of those who survived, or `None` if it was abandoned unseen."""


@dataclass(frozen=True, kw_only=True)
class Aggregation:
    """A part of the `secagg` group."""

    bits: int | None = None
    dropout: float | None = None
    collusion: float = 0.05
    max_norm: float = 64.0

    modular: ClassVar[bool] = True
    shows_neighbours: ClassVar[bool] = False
    """Whether a client learns of others in its cohort."""

    def __post_init__(self) -> None:
        between("secagg.bits", self.bits, 4, 64)
        fraction("secagg.dropout", self.dropout, zero=True)
        fraction("secagg.collusion", self.collusion, zero=True)
        positive("secagg.max_norm", self.max_norm)

    def colluders(self, cohort: int) -> int:
        """Never none: any client knows its own share of the noise, and sees the model."""
        return max(1, math.floor(self.collusion * cohort + 1e-9))

    def summation(self, terms: SumTerms, expected_cohort: int) -> Summation:
        raise NotImplementedError
