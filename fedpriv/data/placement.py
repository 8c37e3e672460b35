"""Places private records by identity: on the training or the held-out side, and with a client.

A record's place follows from its user's id, or from its own content, and from public numbers. Shares are
therefore met on average, not exactly, and a client may be empty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedpriv.core.errors import require
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import ArrayClients, DataRequest, Examples, FederatedData
from fedpriv.data.identity import combined, digests, keyed, uniform
from fedpriv.data.partitions import IndependentPartition, Pool
from fedpriv.data.split import DEFAULT_POPULATION, HoldOut, keeps_users, made_by, renumbered, summary

_CHOSEN_USERS = (
    "client={} takes only some of the users, so one user's presence can displace another, "
    "outside the guarantee: leave client out to train on them all."
)
_DEPENDENT_PARTITION = (
    "The clients were {}, under which one record can move others to another client, outside the guarantee: "
    "partition=dirichlet, quantity and iid place each record by itself, as does shards with public classes."
)
_BY_CHANCE = "Each {} is held out by its own hash, and by chance"


@dataclass(frozen=True)
class Units:
    """What is known of private records before there is a schema."""

    records: Pool
    """The records of one group have one identity and one label."""
    owners: np.ndarray | None = None
    """For each record, its user's index in `user_ids`."""
    user_ids: Sequence[str] = ()
    """Those without a record are users too."""


@dataclass(frozen=True)
class Placement:
    units: Units
    trains_with: np.ndarray
    """For each record, its client, or −1."""
    scored_with: np.ndarray
    """For each record, its held-out owner, or −1. An owner below the population is that client."""
    identities: np.ndarray
    """Of the clients."""
    users: np.ndarray | None
    """The users who are the first clients, in order. `None` where the clients are artificial."""
    held_out_units: int
    origin: str
    validation: bool
    notes: tuple[str, ...]
    caveats: tuple[str, ...]

    @property
    def population(self) -> int:
        return len(self.identities)

    @property
    def held_out_shared(self) -> bool:
        return bool(((self.scored_with >= 0) & (self.scored_with < self.population)).any())

    @property
    def user_ids(self) -> tuple[str, ...]:
        """As in `FederatedData`."""
        if self.users is None:
            return ()
        ids = np.array(self.units.user_ids, object)
        return (*ids[self.users], *[""] * (self.population - len(self.users)), *np.delete(ids, self.users))

    def clients(self, x: Any, y: np.ndarray, origins: np.ndarray, groups: np.ndarray | None) -> ArrayClients:
        """`origins` holds the record that each example came from."""
        owners = self.trains_with[origins]
        clients = ArrayClients.from_owners(x, y, owners, self.population)
        order = clients.order
        if self.users is None:
            order = order[np.lexsort((self.units.records.identities[origins[order]], owners[order]))]
        return replace(clients, order=order, identities=self.identities, groups=groups)

    def federated(
        self,
        examples: Examples,
        origins: np.ndarray,
        task: TaskSpec,
        *,
        test: Examples | None = None,
        notes: Sequence[str] = (),
        caveats: Sequence[str] = (),
        schema: dict[str, Any] | None = None,
        group_name: str | None = None,
    ) -> FederatedData:
        """`test` is public, and is scored unless records were held out. Its owners number as the records' do."""
        clients = self.clients(examples.x, examples.y, origins, examples.groups)
        held_out = test
        if self.held_out_units:
            rows = np.flatnonzero(self.scored_with[origins] >= 0)
            owners = self.scored_with[origins[rows]]
            if self.users is None:
                order = np.lexsort((self.units.records.identities[origins[rows]], owners))
                rows, owners = rows[order], owners[order]
            groups = None if examples.groups is None else examples.groups[rows]
            held_out = Examples(examples.x[rows], examples.y[rows], owners, examples.unit, groups)
        elif test is not None and test.owners is not None:
            users = np.empty(0, np.int64) if self.users is None else self.users
            held_out = replace(test, owners=renumbered(test.owners, users, self.population))
        read = replace(examples, owners=None if self.units.owners is None else self.units.owners[origins])
        return FederatedData(
            clients,
            held_out,
            task,
            (*notes, *self.notes, *summary(read, task, clients, self.origin, held_out, self.validation)),
            (*caveats, *self.caveats),
            schema,
            private_held_out=self.held_out_units > 0,
            held_out_units=self.held_out_units,
            held_out_shared=self.held_out_shared,
            artificial=self.users is None,
            group_name=group_name,
            user_ids=self.user_ids,
            row_identities=self.units.records.identities[origins[clients.order]],
        )


def place(units: Units, request: DataRequest, test_fraction: float, hold_out: HoldOut) -> Placement:
    """Hold out `test_fraction` and then the validation share, and make clients of the rest."""
    owners, count = units.owners, len(units.records.identities)
    people = keyed(digests(units.user_ids), request.stream.child("identity"))
    by_user = owners is not None and hold_out == "users"
    kept_share = (1 - test_fraction) * (1 - (request.validation or 0))
    notes: list[str] = []
    caveats: list[str] = []

    what = "user" if by_user else "record"
    trains, scored = _sides(people if by_user else units.records.identities, test_fraction, request, what)
    if test_fraction and not scored.any():
        notes.append(
            f"Check data.test_fraction: {_BY_CHANCE.format(what).lower()} none of these {len(scored):,} was, "
            "so nothing is scored. Raise it, or give data.test_path."
        )
    candidates = np.flatnonzero(trains) if by_user else np.arange(len(people))
    held_out_users = np.flatnonzero(scored)
    if by_user:
        trains, scored = trains[owners], scored[owners]

    users = None
    if owners is not None and keeps_users(request.partition):
        expected = round(len(people) * kept_share) if by_user else len(people)
        users = _chosen_users(candidates, people, expected, request, notes, caveats)
        population, origin = request.population or len(users), "one for each user"
        numbers = np.full(len(people), -1)
        numbers[users] = np.arange(len(users))
        trains_with = np.where(trains, numbers[owners], -1)
    else:
        population = _artificial_population(units.records, kept_share, request)
        origin = made_by(request.partition)
        trains_with = np.full(count, -1)
        trains_with[trains] = _partitioned(units.records.where(trains), population, request, caveats)
    identities = keyed(np.arange(population), request.stream.child("identity", "number"))
    if users is not None:
        identities[: len(users)] = people[users]

    if owners is not None and by_user:
        held_out_units, holders = len(held_out_users), population + np.searchsorted(held_out_users, owners)
    elif users is not None:
        held_out_units, holders = population, numbers[owners]
    else:
        held_share = (1 - test_fraction) * request.validation if request.validation else test_fraction
        held_out_units = max(1, round(population * held_share / kept_share))
        draws = uniform(units.records.identities, request.stream.child("held-out clients"))
        holders = population + (draws * held_out_units).astype(np.int64)
    scored_with = np.where(scored, holders, -1)
    return Placement(
        units,
        trains_with,
        scored_with,
        identities,
        users,
        held_out_units if (scored_with >= 0).any() else 0,
        origin,
        bool(request.validation),
        tuple(notes),
        tuple(caveats),
    )


def grouped(records: Pool, groups: np.ndarray, identities: np.ndarray) -> Pool:
    """Each record with its group's identity, and with the label of one record of that group."""
    order = np.lexsort((records.identities, groups))
    leaders = order[np.searchsorted(groups[order], groups)]
    return replace(records, identities=identities, labels=records.labels[leaders])


def within_users(content: np.ndarray, owners: np.ndarray | None, user_ids: Sequence[str]) -> np.ndarray:
    """So that equal records of two users are not taken for copies."""
    return content if owners is None else combined(content, digests(user_ids)[owners])


def _sides(
    identities: np.ndarray, test_fraction: float, request: DataRequest, what: str
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the units that train, and of those scored: the validation share if any, else the test's."""
    trains, scored = np.ones(len(identities), bool), np.zeros(len(identities), bool)
    for purpose, share in (("test", test_fraction), ("validation", request.validation)):
        if share:
            require(
                len(identities) > 1,
                f"One {what} cannot be split into training and held-out data: "
                "add data, or set data.test_fraction=0 and no validation share.",
            )
            scored = trains & (uniform(identities, request.stream.child(purpose)) < share)
            trains &= ~scored
    require(
        bool(trains.any()),
        f"{_BY_CHANCE.format(what)} all {len(identities):,} were: add data, or lower data.test_fraction or "
        "eval.validation_fraction.",
    )
    require(
        not request.validation or bool(scored.any()),
        f"{_BY_CHANCE.format(what)} none of these {len(identities):,} was for validation: add data, or raise "
        "eval.validation_fraction.",
    )
    return trains, scored


def _chosen_users(
    candidates: np.ndarray,
    people: np.ndarray,
    expected: int,
    request: DataRequest,
    notes: list[str],
    caveats: list[str],
) -> np.ndarray:
    """Under `client=N`, the N with the lowest hashes. Empty clients make up for a hold-out larger than expected."""
    wanted, found = request.population or len(candidates), len(candidates)
    require(
        wanted <= max(found, expected),
        f"client={wanted} is more than the {max(found, expected):,} users there are to train on, once any "
        "are held out for scoring: lower it, or leave it out to use them all.",
    )
    if wanted > found:
        notes.append(f"The hold-out left {found:,} users to train, so {wanted - found:,} clients are empty.")
    if wanted >= found:
        return candidates
    caveats.append(_CHOSEN_USERS.format(wanted))
    return np.sort(candidates[np.argsort(keyed(people[candidates], request.stream.child("users")))[:wanted]])


def _artificial_population(records: Pool, kept_share: float, request: DataRequest) -> int:
    """By default a power of two for a small file, so that it does not follow the exact number of units."""
    count = len(np.unique(records.identities))
    what = "examples" if count == len(records.identities) else "groups of examples"
    if request.population is None:
        return min(DEFAULT_POPULATION, 1 << int(math.log2(max(1, count * kept_share))))
    require(
        request.population <= count,
        f"client={request.population} is more than the {count:,} {what}: "
        "lower it, or use data=synthetic, which makes data for any number of clients.",
    )
    return request.population


def _partitioned(pool: Pool, population: int, request: DataRequest, caveats: list[str]) -> np.ndarray:
    partition, stream = request.partition, request.stream.child("partition")
    owners = (
        partition.place(pool, population, stream) if isinstance(partition, IndependentPartition) else None
    )
    if owners is not None:
        return owners
    caveats.append(_DEPENDENT_PARTITION.format(made_by(partition)))
    _, firsts, unit_of_record = np.unique(pool.identities, return_index=True, return_inverse=True)
    return partition.assign(pool.labels[firsts], population, stream)[unit_of_record]
