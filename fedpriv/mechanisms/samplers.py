"""Who takes part in a round, and what the way of choosing them is worth to the accountant."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedpriv.accounting.events import Event, FixedSampled, PoissonSampled
from fedpriv.core.checks import between
from fedpriv.core.errors import require
from fedpriv.core.randomness import SecretStream


@dataclass(frozen=True)
class Schedule:
    """The public shape of a run. `expected_cohort` is also the denominator of every round's average."""

    population: int
    expected_cohort: int
    rounds: int

    @property
    def rate(self) -> float:
        return self.expected_cohort / self.population

    @property
    def fair_share(self) -> int:
        """How often each client takes part when turns are shared evenly."""
        return -(-self.rounds * self.expected_cohort // self.population)


def default_cohort(population: int) -> int:
    """A tenth, and everyone in a small federation."""
    return population if population < 100 else round(population / 10)


class Roster:
    """How often and how lately each client has taken part, and the cap on how often."""

    def __init__(self, population: int, cap: int | None) -> None:
        self.cap = cap
        self.counts = np.zeros(population, np.int32)
        self.last_round = np.zeros(population, np.int32)
        self.online: np.ndarray | None = None
        """Which clients can be reached now, where that is known."""

    def record(self, number: int, cohort: np.ndarray) -> None:
        self.counts[cohort] += 1
        self.last_round[cohort] = number

    def remaining(self) -> int:
        """The clients who have not reached the cap."""
        return len(self.counts) if self.cap is None else int(np.count_nonzero(self.counts < self.cap))

    def eligible(self, clients: np.ndarray) -> np.ndarray:
        if self.cap is not None:
            clients = clients[self.counts[clients] < self.cap]
        return clients if self.online is None else clients[self.online[clients]]


@dataclass(frozen=True)
class Amplification:
    """What a secret sample earns: the adjacency under which it does."""

    adjacency: str
    allows_cap: bool
    """Whether the analysis survives clients who stop contributing after a number of turns."""


class Sampler:
    amplification: ClassVar[Amplification | None] = None
    """`None`: even a secret draw earns nothing, and clients are charged each time they take part."""
    steady: ClassVar[bool] = True
    """Whether no cohort is larger than the expected one."""

    def check(self, schedule: Schedule) -> None:
        """Refuse a schedule that this sampler cannot keep."""

    def most_turns(self, schedule: Schedule) -> int:
        """How often one client can be drawn at most."""
        return schedule.rounds

    def draw(self, number: int, schedule: Schedule, roster: Roster, stream: SecretStream) -> np.ndarray:
        """Round `number`'s clients, in ascending order."""
        raise NotImplementedError

    def amplify(self, event: Event, schedule: Schedule) -> Event:
        """What a round costs everyone, if the draw stays secret and the cohort's sum is released by `event`."""
        return event


def _uniform(generator: np.random.Generator, population: int, count: int) -> np.ndarray:
    return np.sort(generator.choice(population, count, replace=False, shuffle=False))


@dataclass(frozen=True)
class Poisson(Sampler):
    """One independent coin per client per round. A client who may not take part counts as a dropout."""

    amplification = Amplification("add_remove", allows_cap=True)
    steady = False

    def draw(self, number: int, schedule: Schedule, roster: Roster, stream: SecretStream) -> np.ndarray:
        # A binomial count and then a uniform subset is the same distribution, in time that follows the cohort.
        generator = stream.generator()
        count = int(generator.binomial(schedule.population, schedule.rate))
        return roster.eligible(_uniform(generator, schedule.population, count))

    def amplify(self, event: Event, schedule: Schedule) -> Event:
        return PoissonSampled(schedule.rate, event)


@dataclass(frozen=True)
class Fixed(Sampler):
    """A uniform cohort of exactly the expected size. Adding a user displaces another, so users are replaced."""

    amplification = Amplification("replace_one", allows_cap=False)

    def draw(self, number: int, schedule: Schedule, roster: Roster, stream: SecretStream) -> np.ndarray:
        if roster.cap is None:  # never top up for offline clients: that would raise the others' sampling rate
            return roster.eligible(
                _uniform(stream.generator(), schedule.population, schedule.expected_cohort)
            )
        pool = roster.eligible(np.arange(schedule.population))
        return pool[_uniform(stream.generator(), len(pool), min(len(pool), schedule.expected_cohort))]

    def amplify(self, event: Event, schedule: Schedule) -> Event:
        if schedule.rate == 1:
            return event
        return FixedSampled(schedule.population, schedule.expected_cohort, event)


@dataclass(frozen=True)
class MinSeparation(Sampler):
    """Clients take turns, longest wait first, at least `gap` rounds apart. It shares turns evenly, which is
    the best use of a budget that is charged per participation."""

    gap: int | None = None

    def __post_init__(self) -> None:
        between("sampler.gap", self.gap, 1)

    def check(self, schedule: Schedule) -> None:
        widest = schedule.population // schedule.expected_cohort
        require(
            self.separation(schedule) <= widest,
            f"sampler.gap={self.gap} leaves too few rested clients to fill a cohort: use at most {widest}.",
        )

    def most_turns(self, schedule: Schedule) -> int:
        return -(-schedule.rounds // self.separation(schedule))

    def separation(self, schedule: Schedule) -> int:
        return self.gap or schedule.population // schedule.expected_cohort

    def draw(self, number: int, schedule: Schedule, roster: Roster, stream: SecretStream) -> np.ndarray:
        rested = (roster.last_round == 0) | (number - roster.last_round >= self.separation(schedule))
        pool = roster.eligible(np.flatnonzero(rested))
        if len(pool) <= schedule.expected_cohort:
            return pool
        # Fewest turns first, then the longest wait, then chance.
        place = roster.counts[pool] * float(number) + roster.last_round[pool]
        place += stream.generator().random(len(pool))
        return np.sort(pool[np.argpartition(place, schedule.expected_cohort)[: schedule.expected_cohort]])
