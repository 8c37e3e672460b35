"""The parts of the `privacy` group. A mode says whom it protects from whom, and where its noise goes."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from fedpriv.accounting.accountant import METHODS, NOISE_RANGE
from fedpriv.accounting.events import SENSITIVITY
from fedpriv.core.checks import between, fraction, positive
from fedpriv.core.components import Registry
from fedpriv.core.errors import InputError, one_of, require
from fedpriv.mechanisms import placements
from fedpriv.mechanisms.encodings import FixedPoint, Floats, Wire
from fedpriv.mechanisms.noise.distributions import IntegerNoise, Noise, RealNoise, Setting
from fedpriv.mechanisms.placements import Placement
from fedpriv.mechanisms.samplers import Amplification, Sampler, default_cohort
from fedpriv.secagg.base import Aggregation


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Either `epsilon`, for which the noise is found, or `noise_multiplier`, with `epsilon` as its cap."""

    epsilon: float | None = None
    delta: float | None = None
    noise_multiplier: float | None = None

    key: ClassVar[str] = "privacy"

    def __post_init__(self) -> None:
        positive(f"{self.key}.epsilon", self.epsilon)
        fraction(f"{self.key}.delta", self.delta)
        between(f"{self.key}.noise_multiplier", self.noise_multiplier, *NOISE_RANGE)

    @property
    def given(self) -> bool:
        return self.epsilon is not None or self.noise_multiplier is not None


@dataclass(frozen=True)
class Site(Setting):
    """What a mode needs to know to place its noise."""

    dimension: int
    noise: Noise
    aggregation: Aggregation

    def wire(self, largest: float) -> Wire:
        if not self.aggregation.modular:
            return Floats()
        most = self.schedule.expected_cohort if self.sampler.steady else self.schedule.population
        return FixedPoint.fitting(self.aggregation.bits, most, largest, self.dimension)


@dataclass(frozen=True, kw_only=True)
class Mode(Budget):
    """`privacy=none`, and what the other modes start from."""

    accountant: str | None = None
    max_participations: int | None = None
    amplification: bool = True

    unit: ClassVar[str | None] = None
    observers: ClassVar[tuple[str, ...]] = ("server", "others")
    trust: ClassVar[str] = "Nothing is protected: no noise is added."

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("privacy.accountant", self.accountant, METHODS)
        between("privacy.max_participations", self.max_participations, 1)
        require(
            self.given or self.unit is None,
            "privacy.epsilon and privacy.noise_multiplier are both null: give one, or use privacy=none.",
        )

    def default_cohort(self, population: int) -> int:
        return default_cohort(population)

    def secret_sample(self, sampler: Sampler) -> Amplification | None:
        """What sampling earns here. Nothing, against a server that knows who took part."""
        return None

    def adjacency(self, sampler: Sampler) -> str:
        return "zero_out"

    def min_survivors(self, site: Site) -> int:
        return 0

    def placement(self, site: Site, noise_multiplier: float) -> Placement:
        return placements.Central(site.dimension, site.wire(1.0))


@dataclass(frozen=True, kw_only=True)
class Central(Mode):
    unit = "user"
    observers = ("others",)
    trust = "The server is trusted: it sees the exact sum of the clipped updates, and adds the noise."

    def secret_sample(self, sampler: Sampler) -> Amplification | None:
        return sampler.amplification if self.amplification else None

    def adjacency(self, sampler: Sampler) -> str:
        earned = self.secret_sample(sampler)
        return earned.adjacency if earned else "zero_out"

    def placement(self, site: Site, noise_multiplier: float) -> Placement:
        sensitivity = SENSITIVITY[self.adjacency(site.sampler)]
        return placements.Central(
            site.dimension, site.wire(1.0), site.noise.process(noise_multiplier, sensitivity, site)
        )


@dataclass(frozen=True, kw_only=True)
class Local(Mode):
    unit = "user"
    trust = "Only the user's own device is trusted: it adds all the noise before anything is sent."

    def adjacency(self, sampler: Sampler) -> str:
        return "replace_one"

    def placement(self, site: Site, noise_multiplier: float) -> Placement:
        if not isinstance(site.noise, RealNoise):
            raise InputError(
                "A client cannot add this `noise` alone: with privacy=local use noise=gaussian or laplace."
            )
        wire = site.wire(1 + placements.LOCAL_TAIL * noise_multiplier)
        return placements.Local(site.dimension, wire, site.noise, noise_multiplier)


@dataclass(frozen=True, kw_only=True)
class LocalDpSgd(Mode):
    unit = "record"
    trust = "Only the device that holds a record is trusted: it adds the noise at every training step."


@dataclass(frozen=True, kw_only=True)
class Distributed(Mode):
    unit = "user"
    trust = (
        "The server is not trusted with the data, only to follow the secure-aggregation protocol: it sees a sum "
        "that already holds every client's share of the noise."
    )

    def default_cohort(self, population: int) -> int:
        """Sampling earns nothing here, and noise falls with the root of the cohort: so everyone, within reason."""
        return max(default_cohort(population), min(population, 1000))

    def min_survivors(self, site: Site) -> int:
        assert site.aggregation.dropout is not None
        cohort = site.schedule.expected_cohort
        return cohort - math.floor(site.aggregation.dropout * cohort + 1e-9)

    def placement(self, site: Site, noise_multiplier: float) -> Placement:
        from fedpriv.mechanisms import distributed

        aggregation, cohort = site.aggregation, site.schedule.expected_cohort
        require(
            aggregation.modular,
            "secagg=none would show the server each client's small share of the noise: "
            "privacy=distributed needs secagg=simulated or secagg=protocol.",
        )
        require(
            site.sampler.steady,
            "This `sampler` gives cohorts of random size, and privacy=distributed needs a known number of noise "
            "shares: use sampler=min_separation or sampler=fixed.",
        )
        if not isinstance(site.noise, IntegerNoise):
            raise InputError(
                "privacy=distributed sums integers: use noise=skellam or noise=discrete_gaussian."
            )
        honest = self.min_survivors(site) - aggregation.colluders(cohort)
        require(
            honest >= 1,
            f"With cohort={cohort}, secagg.dropout and secagg.collusion leave no honest client: raise the cohort, "
            "or lower one of them.",
        )
        placed = distributed.Distributed(
            site.dimension, aggregation.bits or 16, site.noise, noise_multiplier, cohort, honest
        )
        return placed if aggregation.bits or placed.rounding_excess < 0.05 else replace(placed, bits=32)


MODES: Registry[Mode] = Registry(
    "privacy",
    {
        "central": f"{__name__}:Central",
        "local": f"{__name__}:Local",
        "distributed": f"{__name__}:Distributed",
        "local_dpsgd": f"{__name__}:LocalDpSgd",
        "none": f"{__name__}:Mode",
    },
)
