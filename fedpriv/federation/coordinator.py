"""The round: sample, check the budget, collect the sum, add central noise, step the server, commit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedpriv.accounting.accounts import Charge
from fedpriv.accounting.ledger import Ledger
from fedpriv.core.errors import RunError
from fedpriv.core.randomness import SecretStream
from fedpriv.federation.checkpoint import Checkpoint
from fedpriv.federation.exchange import RoundExchange
from fedpriv.federation.messages import Transport
from fedpriv.federation.plan import Plan
from fedpriv.mechanisms.placements import Streams
from fedpriv.mechanisms.samplers import Roster

Scorer = Callable[[Tensor], dict[str, float]]

_FRUITLESS_ROUNDS = 3


@dataclass(frozen=True)
class Round:
    """A committed round."""

    metrics: dict[str, Any]
    diagnostics: dict[str, Any]
    """Outside the guarantee."""


class Coordinator:
    """Carries on from wherever the ledger ends. Nothing of a round is returned until it is committed."""

    def __init__(self, plan: Plan, ledger: Ledger, secret: SecretStream, score: Scorer) -> None:
        self._plan, self._ledger, self._secret, self._score = plan, ledger, secret, score
        self.checkpoint = Checkpoint.from_bytes(ledger.checkpoint())
        self._roster = Roster(plan.schedule.population, plan.participation_cap)
        for number, cohort in ledger.cohorts():
            self._roster.record(number, cohort)
        self._fruitless = 0

    def step(self, transport: Transport) -> Round | None:
        """Run the next round. `None` once the rounds or the budget are spent."""
        plan, ledger, started = self._plan, self._ledger, time.perf_counter()
        number = ledger.rounds + 1
        fewest = plan.summation.terms.min_survivors
        if number > plan.schedule.rounds or self._roster.remaining() < max(fewest, 1):
            return None
        streams = plan.streams(self._secret, number)
        self._roster.online = transport.online()
        cohort = plan.settings.sampler.draw(
            number, plan.schedule, self._roster, streams.secret.child("sample")
        )
        if len(cohort) < fewest:
            cohort = cohort[:0]  # their sum could not be opened, so nobody is asked or charged
        charges = plan.charges(cohort)
        if not ledger.allows(charges):
            return None

        before = self.checkpoint
        metrics = self._public_metrics(number, charges)
        # A secret sample is written down only where a client's own account needs it.
        recorded = cohort if any(c.clients is not None for c in charges) or not plan.secret_sample else None
        # What real devices send is released to the server at once, so it is charged before they are asked.
        prepaid = transport.remote and bool(plan.client_events)
        if prepaid:
            ledger.commit(charges, recorded, {**metrics, "abandoned": True}, None)
            self._roster.record(number, cohort)

        weights = before.server["weights"].numpy()
        faults = streams.secret.child("faults")
        exchange = RoundExchange(plan, transport, number, cohort, weights, before.mechanism, faults)
        total = plan.summation.collect(cohort, plan.context(number), exchange)
        self._watch(exchange)
        after, signal = (before, {}) if total is None else self._advance(total, number, streams)
        if total is None:
            metrics["abandoned"] = True

        scoring = time.perf_counter()
        if number % plan.settings.eval.every == 0 or number == plan.schedule.rounds:
            metrics = {**self._score(plan.settings.server.result(after.server)), **metrics}
        scoring = time.perf_counter() - scoring

        if prepaid:
            ledger.settle(metrics, after.to_bytes())
        else:
            ledger.commit(charges, recorded, metrics, after.to_bytes())
            self._roster.record(number, cohort)
        self.checkpoint = after
        diagnostics = exchange.diagnostics(plan.mechanism.clip_norm(before.mechanism)) | signal
        return Round(
            metrics, {"round": number, **diagnostics, "seconds": time.perf_counter() - started - scoring}
        )

    def _advance(
        self, total: np.ndarray, number: int, streams: Streams
    ) -> tuple[Checkpoint, dict[str, float]]:
        plan, before = self._plan, self.checkpoint
        release = plan.mechanism.release(total, before.mechanism, number, streams)
        if release.event != plan.server_event:
            raise RunError(
                f"The noise drawn ({release.event}) is not the noise planned, so nothing was released."
            )
        server = plan.settings.server.step(before.server, release.estimate, number, plan.schedule.rounds)
        if not math.isfinite(server["weights"].sum()):
            raise RunError(
                f"The model overflowed in round {number}: start again with a lower server.lr or train.lr."
            )
        signal = {
            "estimate_norm": float(release.estimate.norm()),
            "noise_norm": plan.noise_norm(before.mechanism),
        }
        return Checkpoint(server, release.state), signal

    def _public_metrics(self, number: int, charges: Sequence[Charge]) -> dict[str, Any]:
        metrics: dict[str, Any] = {"round": number, "epsilon": None}
        if balances := self._ledger.after(charges):
            headline = balances[0].guarantees()[0]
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
            raise RunError(f"No client has given an update for {self._fruitless} rounds: {cause}")
