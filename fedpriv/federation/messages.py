"""What passes between the coordinator and the clients, and the transport that carries it."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from fedpriv.accounting.events import Event
from fedpriv.mechanisms.mechanism import State
from fedpriv.secagg.base import Answer, Question


@dataclass(frozen=True)
class Request:
    round: int
    stage: str
    clients: np.ndarray
    personal: Mapping[int, bytes] = field(default_factory=dict)
    weights: np.ndarray | None = None
    """The global model, in the stage that trains."""
    state: State = field(default_factory=dict)

    def to(self, clients: np.ndarray) -> "Request":
        """The part of this request that concerns some of its clients."""
        personal = {c: self.personal[c] for c in clients.tolist()} if self.personal else {}
        return replace(self, clients=clients, personal=personal)

    def question(self, memory: MutableMapping[int, bytes], context: bytes) -> Question:
        return Question(self.stage, self.clients, self.personal, memory, context)


@dataclass(frozen=True)
class Diagnostics:
    """What only a simulation knows of some clients. It is outside the guarantee and never leaves a device."""

    norms: np.ndarray
    losses: np.ndarray
    failures: Mapping[int, str]


@dataclass(frozen=True)
class Reply:
    answer: Answer
    events: Mapping[str, Event] = field(default_factory=dict)
    """The noise that each of these clients drew, by account."""
    diagnostics: Diagnostics | None = None


class Transport(Protocol):
    """All that a runtime implements."""

    @property
    def description(self) -> str: ...

    @property
    def remote(self) -> bool:
        """Whether the clients are other parties, so that their replies are releases as soon as they are sent."""

    def online(self) -> np.ndarray | None:
        """A mask of the clients that can be reached now; `None` for all."""

    def exchange(self, request: Request) -> Iterator[Reply]:
        """Each client is in at most one reply. One that is in none has dropped out."""
