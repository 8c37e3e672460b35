"""The plan: the parts of one run, assembled from settings in which nothing is left to choose.

The server and every client assemble the same plan from the same settings, so a device can work out for
itself what a request will cost it.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedpriv.accounting.accounts import Account, Charge
from fedpriv.accounting.events import Event
from fedpriv.core.checks import require
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import Layout
from fedpriv.federation.modes import Budget, Site
from fedpriv.federation.settings import Settings
from fedpriv.mechanisms.clippers import ClipRule, Fixed
from fedpriv.mechanisms.mechanism import Mechanism, State
from fedpriv.mechanisms.placements import Placement, Streams
from fedpriv.mechanisms.samplers import Amplification, Schedule
from fedpriv.secagg.base import Summation, SumTerms
from fedpriv.training.base import DpSgd


@dataclass(frozen=True)
class Plan:
    settings: Settings
    layout: Layout

    @cached_property
    def schedule(self) -> Schedule:
        top = self.settings.top
        assert top.client is not None and top.cohort is not None
        return Schedule(top.client, top.cohort, top.rounds)

    @property
    def secret_sample(self) -> Amplification | None:
        """Set where the user-level guarantee rests on nobody learning who was sampled."""
        return self.settings.privacy.secret_sample(self.settings.sampler)

    @property
    def participation_cap(self) -> int | None:
        return self.settings.privacy.max_participations

    @cached_property
    def mechanism(self) -> Mechanism:
        settings, cohort = self.settings, self.schedule.expected_cohort
        placement = self.placement(settings.privacy.noise_multiplier or 0.0)
        require(
            not placement.too_coarse,
            f"secagg.bits={placement.bits} is too few for this many clients, this noise and this model: "
            "rounding would drown the updates. Raise it.",
        )
        coded = settings.codec.coded(self.layout)
        clipper = self._clip_rule.clipper(coded, cohort, placement.sum_noise_std(cohort))
        return Mechanism(self.layout, settings.codec, clipper, placement, cohort)

    @cached_property
    def summation(self) -> Summation:
        placement = self.mechanism.placement
        fewest = self.settings.privacy.min_survivors(self._site)
        terms = SumTerms(placement.length, placement.bits, fewest, insist=self.secret_sample is not None)
        return self.settings.secagg.summation(terms, self.schedule.expected_cohort)

    @cached_property
    def dpsgd(self) -> DpSgd | None:
        budget = self.settings.record_budget
        return None if budget is None else self.dpsgd_with(budget.noise_multiplier or 0.0)

    @cached_property
    def accounts(self) -> tuple[Account, ...]:
        """The first is the headline."""
        settings, mode = self.settings, self.settings.privacy

        def account(
            unit: str, budget: Budget, observers: tuple[str, ...], adjacency: str, most: int | None
        ) -> Account:
            assert budget.delta is not None
            return Account(
                unit, unit, observers, adjacency, budget.delta, mode.accountant, budget.epsilon, most
            )

        accounts = []
        if user := settings.user_budget:
            accounts.append(account("user", user, mode.observers, mode.adjacency(settings.sampler), None))
        if record := settings.record_budget:
            most = (self.participation_cap or self.schedule.rounds) if self.secret_sample else None
            accounts.append(account("record", record, ("server", "others"), "add_remove", most))
        return tuple(accounts)

    @cached_property
    def client_events(self) -> dict[str, Event]:
        """The noise that each client must report having drawn, by account."""
        placement = self.mechanism.placement
        events = {
            "user": placement.event if placement.at_clients else None,
            "record": self.dpsgd.event if self.dpsgd else None,
        }
        return {name: event for name, event in events.items() if event is not None}

    @property
    def server_event(self) -> Event | None:
        placement = self.mechanism.placement
        return None if placement.at_clients else placement.event

    def charges(self, cohort: np.ndarray) -> list[Charge]:
        """What a round costs. Whoever is asked pays, whether or not an answer arrives."""
        charges = [Charge(name, event, cohort) for name, event in self.client_events.items()]
        if (event := self.server_event) is not None:
            charges.append(Charge("user", self.sampled(event), None if self.secret_sample else cohort))
        return charges

    def sampled(self, event: Event) -> Event:
        return self.settings.sampler.amplify(event, self.schedule) if self.secret_sample else event

    def placement(self, noise_multiplier: float) -> Placement:
        return self.settings.privacy.placement(self._site, noise_multiplier)

    def dpsgd_with(self, noise_multiplier: float) -> DpSgd:
        given = self.settings.dpsgd
        clip_norm = self.settings.clip.norm if self.settings.privacy.unit == "record" else given.clip_norm
        assert clip_norm and given.sample_rate and given.steps and given.expected_batch
        return DpSgd(clip_norm, noise_multiplier, given.sample_rate, given.steps, given.expected_batch)

    def clip_norm(self, state: State) -> float | None:
        """The norm that bounds the headline's unit."""
        return (
            self.settings.clip.norm
            if self.settings.privacy.unit == "record"
            else self.mechanism.clip_norm(state)
        )

    def noise_norm(self, state: State) -> float:
        """About how long the user-level noise in a round's estimate is."""
        mechanism, cohort = self.mechanism, self.schedule.expected_cohort
        std = mechanism.placement.sum_noise_std(cohort) / cohort * (mechanism.clip_norm(state) or 0.0)
        return std * math.sqrt(self._site.dimension)

    def streams(self, secret: SecretStream, number: int) -> Streams:
        assert self.settings.top.public_seed is not None
        public = PublicStream.from_seed(self.settings.top.public_seed)
        return Streams(public.child("round", number), secret.child("round", number))

    def context(self, number: int) -> bytes:
        """Names this round of this run in protocol messages."""
        return f"{self.settings.top.public_seed}/{number}".encode()

    @cached_property
    def _clip_rule(self) -> ClipRule:
        """Under record-level DP `clip` bounds examples, not updates. Integers need some bound all the same."""
        settings = self.settings
        if settings.clip.norm is not None and settings.privacy.unit != "record":
            return settings.clip
        return Fixed(settings.secagg.max_norm if settings.secagg.modular else None)

    @cached_property
    def _site(self) -> Site:
        settings = self.settings
        dimension = settings.codec.coded(self.layout).dimension + self._clip_rule.extra
        return Site(dimension, self.schedule, settings.sampler, settings.noise, settings.secagg)
