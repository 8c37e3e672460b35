"""The share of the data that the user declares public: it leaves the clients, and no guarantee covers it."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from annotated_types import Interval

from fedpriv.core.bounds import Count, FractionOrZero, Positive
from fedpriv.core.components import parse
from fedpriv.core.errors import require
from fedpriv.core.randomness import PublicStream
from fedpriv.data.base import ArrayClients, ClientBlock, Clients, Examples, FederatedData, in_memory
from fedpriv.data.identity import uniform
from fedpriv.planning.settings import Settings


@dataclass(frozen=True)
class PublicSplit:
    """The `public` block."""

    fraction: FractionOrZero = 0.0
    take: Literal["clients", "rows"] = "clients"
    epochs: Annotated[int, Interval(ge=0, le=100_000)] = 0
    lr: Positive = 1e-3
    batch_size: Count = 32

    def __post_init__(self) -> None:
        require(
            self.fraction > 0 or not self.epochs,
            f"public.epochs={self.epochs} has nothing to pretrain on: declare a share with public.fraction.",
        )

    @classmethod
    def of(cls, settings: Settings) -> "PublicSplit":
        return parse(cls, settings.values.get("public", {}), "public")

    def apply(self, data: FederatedData, stream: PublicStream) -> tuple[FederatedData, Examples | None]:
        """The private rest, and the public examples. The population stays, so a public client is empty."""
        if not self.fraction:
            return data, None
        if self.take == "clients":
            # An artificial client's number is its identity already.
            people = in_memory(data.clients).identities if data.user_ids else None
            chosen = self._choose(data.clients.population, people, stream, "or set public.take=rows")
            block = data.clients.block(chosen)
            rest, public = _without(data.clients, chosen), Examples(block.x[block.rows], block.y[block.rows])
            whose = f"all the data of {len(chosen):,} clients"
        else:
            clients = in_memory(data.clients)
            chosen = self._choose(clients.examples, data.row_identities, stream, "or add data")
            rows = clients.order[chosen]
            rest, public = _without_rows(clients, chosen), Examples(clients.x[rows], clients.y[rows])
            whose = "taken from among all clients' rows"
        require(len(public.y) > 0, "The clients drawn as public hold no examples: raise public.fraction.")
        note = f"{len(public.y):,} of these examples, {whose}, are set aside as public."
        caveat = (
            f"The public split (public.fraction={self.fraction:g}, {whose}) is used without noise: "
            "the guarantee does not cover it, nor any pretraining on it."
        )
        notes, caveats = (*data.notes, note), (*data.caveats, caveat)
        rest_data = dataclasses.replace(data, clients=rest, notes=notes, caveats=caveats, row_identities=None)
        return rest_data, public

    def _choose(
        self, total: int, identities: np.ndarray | None, stream: PublicStream, remedy: str
    ) -> np.ndarray:
        """Each by its own hash where they have identities, and otherwise the exact share."""
        if identities is None:
            chosen = np.sort(stream.generator().choice(total, round(self.fraction * total), replace=False))
        else:
            chosen = np.flatnonzero(uniform(identities, stream) < self.fraction)
        count = len(chosen)
        require(
            0 < count < total,
            f"public.fraction={self.fraction} of {total:,} {self.take} leaves "
            f"{'none private' if count else 'none public'}: change it, {remedy}.",
        )
        return chosen


def _without_rows(clients: ArrayClients, positions: np.ndarray) -> ArrayClients:
    """`positions` in the clients' order, sorted."""
    offsets = clients.offsets - np.searchsorted(positions, clients.offsets)
    return dataclasses.replace(clients, order=np.delete(clients.order, positions), offsets=offsets)


def _without(clients: Clients, emptied: np.ndarray) -> Clients:
    if not isinstance(clients, ArrayClients):
        return _Emptied(clients, emptied)
    owners = np.repeat(np.arange(clients.population), np.diff(clients.offsets))
    return _without_rows(clients, np.flatnonzero(np.isin(owners, emptied)))


@dataclass(frozen=True)
class _Emptied:
    """Clients made on demand, some of whom hold nothing."""

    whole: Clients
    emptied: np.ndarray

    @property
    def population(self) -> int:
        return self.whole.population

    @property
    def examples(self) -> int:
        return self.whole.examples - int(self.whole.sizes(self.emptied).sum())

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return np.where(np.isin(clients, self.emptied), 0, self.whole.sizes(clients))

    def block(self, clients: np.ndarray) -> ClientBlock:
        block, kept = self.whole.block(clients), ~np.isin(clients, self.emptied)
        rows = block.rows[np.repeat(kept, block.sizes)]
        return dataclasses.replace(block, sizes=block.sizes * kept, rows=rows)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.whole.fingerprint().encode() + self.emptied.tobytes()).hexdigest()
