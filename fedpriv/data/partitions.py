"""Partitions of pooled examples into clients. Each gives every example to exactly one client.

`assign` looks at all examples together, which suits public data. `place` decides each record's client from
that record alone, as private data needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np

from fedpriv.core.bounds import Count, Positive
from fedpriv.core.errors import InputError, require
from fedpriv.core.randomness import PublicStream
from fedpriv.data.identity import choice, uniform


@dataclass(frozen=True)
class Pool:
    """Private records, as a partition sees them."""

    identities: np.ndarray
    labels: np.ndarray
    """Indices into `names`."""
    names: Sequence[str]
    public_classes: int = 0
    """How many of the first `names` are public. Any other label's index depends on what labels there are."""

    def where(self, keep: np.ndarray) -> "Pool":
        return replace(self, identities=self.identities[keep], labels=self.labels[keep])


@runtime_checkable
class IndependentPartition(Protocol):
    def place(self, pool: Pool, population: int, stream: PublicStream) -> np.ndarray | None:
        """The client that holds each record, or `None` if that cannot follow from the record alone."""


@dataclass(frozen=True)
class Dirichlet:
    """Label skew (Yurochkin et al. 2019): each class is split over the clients in Dirichlet(alpha) shares.

    Sizes are uneven, and a client may be left empty.
    """

    alpha: Positive = 0.5

    def assign(self, labels: np.ndarray, population: int, stream: PublicStream) -> np.ndarray:
        _check_enough(labels, population)
        rng = stream.generator()
        counts = np.unique(labels, return_counts=True)[1]
        owners = np.empty(len(labels), np.int64)
        owners[_sorted_by_label(labels, rng)] = np.concatenate(
            [_uneven_owners(count, population, self.alpha, rng) for count in counts]
        )
        return owners

    def place(self, pool: Pool, population: int, stream: PublicStream) -> np.ndarray:
        owners, order = np.empty(len(pool.labels), np.int64), np.argsort(pool.labels)
        for rows in np.split(order, np.flatnonzero(np.diff(pool.labels[order])) + 1):
            rng = stream.child("label", pool.names[pool.labels[rows[0]]]).generator()
            owners[rows] = choice(pool.identities[rows], _shares(population, self.alpha, rng), stream)
        return owners


@dataclass(frozen=True)
class Shards:
    """Label shards (McMahan et al. 2017): sort by label, cut into equal shards, and assign those at random."""

    shards_per_client: Count = 2

    def assign(self, labels: np.ndarray, population: int, stream: PublicStream) -> np.ndarray:
        _check_enough(labels, population)
        shards = population * self.shards_per_client
        require(
            shards <= len(labels),
            f"{len(labels):,} examples cannot be cut into {shards:,} shards: "
            "lower client or partition.shards_per_client.",
        )
        rng = stream.generator()
        holders = rng.permutation(shards) % population
        owners = np.empty(len(labels), np.int64)
        owners[_sorted_by_label(labels, rng)] = holders[np.arange(len(labels)) * shards // len(labels)]
        return owners

    def place(self, pool: Pool, population: int, stream: PublicStream) -> np.ndarray | None:
        """Each public class gets an equal part of the shards, however many records it has."""
        if not (classes := pool.public_classes):
            return None
        shards = population * self.shards_per_client
        places = np.minimum(pool.labels, classes - 1) + uniform(pool.identities, stream)
        holders = stream.generator().permutation(shards) % population
        return holders[np.minimum(places * shards / classes, shards - 1).astype(np.int64)]


@dataclass(frozen=True)
class Quantity:
    """Quantity skew: one example each, and the rest in Dirichlet(alpha) shares whatever their labels."""

    alpha: Positive = 0.5

    def assign(self, labels: np.ndarray, population: int, stream: PublicStream) -> np.ndarray:
        _check_enough(labels, population)
        rng = stream.generator()
        rest = _uneven_owners(len(labels) - population, population, self.alpha, rng)
        return rng.permutation(np.concatenate([np.arange(population), rest]))

    def place(self, pool: Pool, population: int, stream: PublicStream) -> np.ndarray:
        """No client is promised a record."""
        return choice(pool.identities, _shares(population, self.alpha, stream.generator()), stream)


@dataclass(frozen=True)
class Iid:
    """Equal shares, at random."""

    def assign(self, labels: np.ndarray, population: int, stream: PublicStream) -> np.ndarray:
        _check_enough(labels, population)
        return stream.generator().permutation(len(labels)) % population

    def place(self, pool: Pool, population: int, stream: PublicStream) -> np.ndarray:
        return choice(pool.identities, np.ones(population), stream)


@dataclass(frozen=True)
class Natural:
    """A client for each of the data's own users. Only data without users ever reaches `assign`."""

    def assign(self, labels: np.ndarray, population: int, stream: PublicStream) -> np.ndarray:
        raise InputError(
            "partition=natural needs users, and this data names none: "
            "set data.user, or choose partition=dirichlet, shards, quantity or iid."
        )


@dataclass(frozen=True)
class NaturalOrDirichlet(Dirichlet):
    """`Natural` where the data has users, and `Dirichlet` where it has none."""


def _check_enough(labels: np.ndarray, population: int) -> None:
    require(
        population <= len(labels),
        f"client={population} is more than the {len(labels):,} training examples: "
        "lower it, or use data=synthetic, which makes data for any number of clients.",
    )


def _sorted_by_label(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Row numbers by label, and at random within a label."""
    shuffled = rng.permutation(len(labels))
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


def _shares(population: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet(np.full(population, min(alpha, 1e12)))  # a far larger alpha overflows


def _uneven_owners(count: int, population: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    shares = _shares(population, alpha, rng)
    return np.repeat(np.arange(population), rng.multinomial(count, shares / shares.sum()))
