"""Personal budgets (Boenisch et al. 2023): public tiers of users, each with its own ε, under one noise.

A stricter tier is sampled less often, or clipped to a smaller norm. Each tier has its own account, and its
own guarantee. Tiers are fixed before round one and must not depend on the users' data.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, cast

import numpy as np
from annotated_types import Interval

from fedpriv.accounting import accountant
from fedpriv.accounting.events import Event, Gaussian, PoissonSampled, Repeated, Together
from fedpriv.core.bounds import Positive
from fedpriv.core.capabilities import Capability, Component, Need
from fedpriv.core.errors import require
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.mechanisms.samplers import ParticipationHistory, PoissonSampler, Schedule


@dataclass(frozen=True)
class Tier:
    """Users with one budget. A run without tiers has a single one, with no `index`."""

    epsilon: float | None
    index: int | None = None
    rate: float | None = None
    limit: float = 1.0
    """The share of the clip norm to which its users' updates are clipped."""

    @property
    def account(self) -> str:
        return "user" if self.index is None else f"user:{self.index}"

    def narrowed(self, event: Event) -> Event:
        """The same noise, relative to this tier's sensitivity."""
        return event if self.limit == 1 else Gaussian(cast(Gaussian, event).noise_multiplier / self.limit)


@dataclass(frozen=True)
class Tiers(Component):
    """The `tiers` settings."""

    epsilons: tuple[Positive, ...] = ()
    shares: tuple[Positive, ...] | None = None
    of_client: tuple[int, ...] | None = None
    by: Literal["rate", "clip"] = "rate"
    factors: tuple[Annotated[float, Interval(ge=1e-12, le=1)], ...] | None = None
    of_user: dict[Any, Any] | str | None = field(default=None, repr=False)
    column: str | int | None = None
    resolved_for: int | None = None
    """The public seed under which `of_client` was worked out from users' ids. See `runs/tiers.py`."""

    def __post_init__(self) -> None:
        count = len(self.epsilons)
        require(count <= 16, "tiers.epsilons has more than 16 tiers: merge some.")
        for key, values in (("epsilons", self.epsilons), ("shares", self.shares), ("factors", self.factors)):
            require(
                values is None or len(values) == count,
                f"tiers.{key} needs a number for each of tiers.epsilons.",
            )
        ways = [key for key in ("shares", "of_client", "of_user", "column") if getattr(self, key) is not None]
        if self.of_user is not None or self.column is not None:
            require(count > 0, f"tiers.{ways[-1]} needs tiers.epsilons: give the ε of each tier.")
            require(
                len(ways) == 1 or (ways == ["of_client", "column"] and self.resolved_for is not None),
                f"tiers.{ways[0]} and tiers.{ways[-1]} both assign the tiers: give one.",
            )
        require(
            self.of_client is None or (self.shares is None and set(self.of_client) == set(range(count))),
            "tiers.of_client must give each client a position in tiers.epsilons, counted from 0, use every "
            "tier, and come without tiers.shares.",
        )

    def needs(self) -> Iterable[Need]:
        if not self.epsilons:
            return
        for capability, setting in (
            (Capability.CENTRAL_NOISE, "privacy=central"),
            (Capability.GAUSSIAN, "noise=gaussian"),
            (Capability.EVEN_SPENDING, "spending=even"),
            (Capability.IDENTITY_CODEC, "codec=none"),
        ):
            yield Need(capability, f"Personal budgets (tiers.epsilons) need {setting}: use it.")
        if self.by == "rate":
            refusal = "tiers.by=rate needs a secret Poisson sample: use sampler=poisson, or tiers.by=clip."
            yield from (
                Need(Capability.SECRET_SAMPLE, refusal),
                Need(Capability.INDEPENDENT_SAMPLING, refusal),
            )
        yield Need(
            Capability.NO_AMPLIFICATION | Capability.INDEPENDENT_SAMPLING,
            "In a fixed cohort a strict user displaces one with a larger clip norm, which its tier does not cover: "
            "use sampler=poisson, or privacy.amplification=false.",
        )
        if self.by == "clip":
            yield Need(
                Capability.CONSTANT_NORM,
                "tiers.by=clip would distort the count that adapts the clip norm: use clip=fixed.",
            )
        yield Need(Capability.NO_DPSGD, "Personal budgets do not combine with DP-SGD: remove dpsgd.epsilon.")

    def each(self) -> list[Tier]:
        """The loosest first, since the first guarantee is the headline."""
        factors = self.factors or [1.0] * len(self.epsilons)
        tiers = [
            Tier(epsilon, index, rate=factor) if self.by == "rate" else Tier(epsilon, index, limit=factor)
            for index, (epsilon, factor) in enumerate(zip(self.epsilons, factors, strict=True))
        ]
        return sorted(tiers, key=lambda tier: (-(tier.rate or tier.limit), -(tier.epsilon or 0)))

    def membership(self, population: int, stream: PublicStream) -> np.ndarray:
        """Each client's tier."""
        if self.of_client is not None:
            require(
                len(self.of_client) == population,
                f"tiers.of_client needs a tier for each of {population:,} clients.",
            )
            return np.array(self.of_client)
        require(
            self.of_user is None and self.column is None,
            "tiers.of_user and tiers.column need data with users, loaded here: otherwise give tiers.shares or "
            "tiers.of_client.",
        )
        shares = np.array(self.shares or [1.0] * len(self.epsilons))
        sizes = np.diff(np.round(np.cumsum([0, *shares]) / shares.sum() * population).astype(int))
        require(
            bool(sizes.all()), "tiers.shares leaves a tier without a client: raise its share, or remove it."
        )
        return stream.generator().permutation(np.repeat(np.arange(len(sizes)), sizes))


@dataclass(frozen=True, eq=False)
class TieredPoisson(PoissonSampler):
    """One independent coin per client per round, at the rate of the client's tier."""

    rates: np.ndarray

    def draw(
        self, number: int, schedule: Schedule, history: ParticipationHistory, stream: SecretStream
    ) -> np.ndarray:
        return history.eligible(np.flatnonzero(stream.generator().random(len(self.rates)) < self.rates))


def by_clip(noise_for: Callable[[float], float], epsilons: Sequence[float]) -> tuple[float, list[float]]:
    """The shared noise multiplier, and each tier's share of the clip norm."""
    needed = [noise_for(epsilon) for epsilon in epsilons]
    return min(needed), [min(needed) / own for own in needed]


def by_rate(
    epsilons: Sequence[float],
    sizes: np.ndarray,
    schedule: Schedule,
    delta: float,
    method: str,
    others: Sequence[Event] = (),
) -> tuple[float, list[float]]:
    """The shared noise multiplier, and each tier's rate, for a cohort near the scheduled one where one exists.

    `others` are the events of the job's other phases.
    """

    def run(noise: float, rate: float) -> Event:
        return Together((*others, Repeated(schedule.rounds, PoissonSampled(min(rate, 1.0), Gaussian(noise)))))

    def rate_for(noise: float, epsilon: float) -> float:
        if accountant.epsilon([run(noise, 1.0)], delta, method) <= epsilon:
            return 1.0
        return min(
            1.0, 1 / accountant.calibrate(lambda x: run(noise, 1 / x), epsilon, delta, method, "tiers")
        )

    # The noise that suits the average tier is close. But a little noise cannot meet a strict tier at any rate.
    average = float(np.average(epsilons, weights=sizes))
    least = accountant.calibrate(lambda z: run(z, schedule.rate / 100), min(epsilons), delta, method, "tiers")
    noise = accountant.calibrate(lambda z: run(z, schedule.rate), average, delta, method, "tiers")
    for _ in range(12):
        used = max(noise, least)
        rates = [rate_for(used, epsilon) for epsilon in epsilons]
        excess = math.log(float(sizes @ rates) / schedule.expected_cohort)
        if abs(excess) < 0.02 or (excess > 0 and used == least):
            break
        noise = used * math.exp(-0.6 * excess)
    return used, rates
