"""The round: sample, check the budget, collect the sum, add central noise, step the server, commit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedpriv.accounting.accounts import Charge
from fedpriv.accounting.events import Event
from fedpriv.accounting.ledger import Ledger
from fedpriv.core.errors import RunError
from fedpriv.core.randomness import SecretStream
from fedpriv.federation.checkpoint import Checkpoint
from fedpriv.federation.exchange import RoundExchange
from fedpriv.federation.messages import Transport
from fedpriv.mechanisms.mechanism import State, shared
from fedpriv.mechanisms.placements import Streams
from fedpriv.mechanisms.samplers import Roster
from fedpriv.planning.plan import Plan

Scorer = Callable[[Tensor], dict[str, float]]
Guide = Callable[[Tensor, Streams], Tensor]

_FRUITLESS_ROUNDS = 3


@dataclass(frozen=True)
class Round:
    """A committed round."""

    metrics: dict[str, Any]
    diagnostics: dict[str, Any]
    """Outside the guarantee."""


class Coordinator:
    """Carries on from wherever the ledger ends. Nothing of a round is returned until it is committed."""

    def __init__(self, plan: Plan, ledger: Ledger, secret: SecretStream, score: Scorer, guide: Guide) -> None:
        self._plan, self._ledger, self._secret, self._score, self._guide = plan, ledger, secret, score, guide
        self.checkpoint = Checkpoint.from_bytes(ledger.checkpoint())
        self._roster = Roster(plan.schedule.population, plan.participation_cap)
        for number, cohort in ledger.cohorts():
            self._roster.record(number, cohort)
        self._fruitless = 0

    def step(self, transport: Transport) -> Round | None:
        """Run the next round. `None` once the rounds or the budget are spent."""
        plan, ledger, before, started = self._plan, self._ledger, self.checkpoint, time.perf_counter()
        number = ledger.rounds + 1
        streams = plan.streams(self._secret, number)
        if number > plan.schedule.rounds or (cohort := self._sample(number, streams, transport)) is None:
            return None
        process = plan.placement.process
        planned = None if process is None else process.planned(number, before.mechanism)
        charges = plan.charges(cohort, planned)
        if not ledger.allows(charges):
            return None

        metrics = self._public_metrics(number, charges)
        # What real devices send is released to the server at once, so it is charged before they are asked.
        prepaid = transport.remote and bool(plan.client_events)
        if prepaid:
            self._commit(charges, cohort, {**metrics, "abandoned": True}, None)

        weights = before.server["weights"]
        state = plan.mechanism.prepare(before.mechanism, streams, lambda: self._guide(weights, streams))
        faults = streams.secret.child("faults")
        exchange = RoundExchange(plan, transport, number, cohort, weights.numpy(), shared(state), faults)
        total = plan.summation.collect(cohort, plan.context(number), exchange)
        self._watch(exchange)
        after, signal = (
            (before, {}) if total is None else self._advance(total, state, planned, number, streams)
        )
        if total is None:
            metrics["abandoned"] = True
        metrics |= plan.settings.codec.findings(after.mechanism)

        scoring = time.perf_counter()
        if number % plan.settings.eval.every == 0 or number == plan.schedule.rounds:
            metrics = {**self._score(plan.settings.server.result(after.server)), **metrics}
        scoring = time.perf_counter() - scoring

        if prepaid:
            ledger.settle(metrics, after.to_bytes())
        else:
            self._commit(charges, cohort, metrics, after.to_bytes())
        self.checkpoint = after
        diagnostics = exchange.diagnostics(plan.mechanism.clip_norm(state)) | signal
        return Round(
            metrics, {"round": number, **diagnostics, "seconds": time.perf_counter() - started - scoring}
        )

    def _sample(self, number: int, streams: Streams, transport: Transport) -> np.ndarray | None:
        """`None` when too few clients have a turn left. A secret sample goes on, or stopping would give it away."""
        plan, fewest = self._plan, self._plan.summation.terms.min_survivors
        if not plan.secret_sample and self._roster.remaining() < max(fewest, 1):
            return None
        self._roster.online = transport.online()
        cohort = plan.sampler.draw(number, plan.schedule, self._roster, streams.secret.child("sample"))
        return (
            cohort if len(cohort) >= fewest else cohort[:0]
        )  # a sum that could not be opened is not asked for

    def _commit(
        self, charges: Sequence[Charge], cohort: np.ndarray, metrics: dict[str, Any], state: bytes | None
    ) -> None:
        # A secret sample is written down only where a client's own account needs it.
        needed = any(charge.clients is not None for charge in charges) or not self._plan.secret_sample
        self._ledger.commit(charges, cohort if needed else None, metrics, state)
        self._roster.record(self._ledger.rounds, cohort)

    def _advance(
        self, total: np.ndarray, state: State, planned: Event | None, number: int, streams: Streams
    ) -> tuple[Checkpoint, dict[str, float]]:
        plan = self._plan
        release = plan.mechanism.release(total, state, number, streams)
        if release.event != planned:
            raise RunError(
                f"The noise drawn ({release.event}) is not the noise planned, so nothing was released."
            )
        server = plan.settings.server.step(
            self.checkpoint.server, release.estimate, number, plan.schedule.rounds
        )
        if not math.isfinite(server["weights"].sum()):
            raise RunError(
                f"The model overflowed in round {number}: start again with a lower server.lr or train.lr."
            )
        signal = {"estimate_norm": float(release.estimate.norm()), "noise_norm": plan.noise_norm(state)}
        return Checkpoint(server, release.state), signal

    def _public_metrics(self, number: int, charges: Sequence[Charge]) -> dict[str, Any]:
        metrics: dict[str, Any] = {"round": number, "epsilon": None}
        if balances := self._ledger.after(charges):
            same_unit = [b.guarantees()[0] for b in balances if b.account.unit == balances[0].account.unit]
            headline = max(same_unit, key=lambda guarantee: guarantee.epsilon)
            metrics |= {key: getattr(headline, key) for key in ("epsilon", "delta", "unit", "observer")}
        metrics["clip_norm"] = self._plan.clip_norm(self.checkpoint.mechanism)
        if self._plan.settings.top.seed is not None:
            metrics["experiment"] = True
        return metrics

    def _watch(self, exchange: RoundExchange) -> None:
        """Stop rather than spend the whole budget on rounds of pure noise."""
        if exchange.fruitless is not None:
            self._fruitless = self._fruitless + 1 if exchange.fruitless else 0
        if self._fruitless >= min(_FRUITLESS_ROUNDS, self._plan.schedule.rounds):
            cause = next(iter(exchange.failures.values()), "they declined, or did not answer in time")
            raise RunError(
                f"No client has given an update for {self._fruitless} rounds. "
                f"The cause, which is outside the guarantee: {cause}"
            )
