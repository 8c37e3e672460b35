"""A job: a list of phases among which one budget is split.

The phase that trains has the run's own settings. Any other asks every client, with a fixed clip and fresh noise,
under the same trust model. It gets its `budget_share` of 1/z², where z is the multiplier of the one Gaussian release
that would spend the whole budget. Training is calibrated last, so that all the phases' events compose to the budget.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpriv.accounting import accountant
from fedpriv.accounting.accountant import NoiseMultiplier
from fedpriv.accounting.accounts import Account, Charge, Guarantee
from fedpriv.accounting.events import Event, Gaussian
from fedpriv.core.bounds import Count, Fraction
from fedpriv.core.capabilities import Capability
from fedpriv.core.components import parse
from fedpriv.core.errors import require
from fedpriv.core.task import TaskSpec
from fedpriv.core.vectors import Layout
from fedpriv.data.facts import DataFacts
from fedpriv.federation.phase import TRAINING, Phase
from fedpriv.federation.query import Query
from fedpriv.mechanisms.clipping import ClipNorm
from fedpriv.planning import requirements, statement
from fedpriv.planning.plan import Plan
from fedpriv.planning.planner import make_plan, sized
from fedpriv.planning.settings import Settings
from fedpriv.queries import QUERIES
from fedpriv.queries.base import QueryContext, QuerySpec

if TYPE_CHECKING:
    from fedpriv.runs.workload import Workload

MOST_PHASES = 16


@dataclass(frozen=True)
class PhaseSettings:
    """One entry of a run's stored `phases`. A run without that list has one phase, which trains."""

    name: str
    query: dict[str, Any]
    budget_share: Fraction | None = None
    rounds: Count = 1
    clip_norm: ClipNorm = 1.0
    noise_multiplier: NoiseMultiplier | None = None
    """Of the `privacy` group. The planner fills it in."""
    dpsgd_noise_multiplier: NoiseMultiplier | None = None
    """Of record-level noise beneath user-level DP."""

    @cached_property
    def spec(self) -> QuerySpec:
        return QUERIES.build(self.query)


@dataclass(frozen=True)
class Job:
    phases: tuple[PhaseSettings, ...]
    plans: tuple[Plan, ...]
    main: int
    """The position of the phase that trains."""

    @property
    def plan(self) -> Plan:
        """Of the main phase. Its settings are the run's, and planning them again changes nothing."""
        return self.plans[self.main]

    @property
    def accounts(self) -> tuple[Account, ...]:
        return self.plan.accounts

    def query(self, index: int, workload: "Workload") -> Query:
        plan, spec = self.plans[index], self.phases[index].spec
        query = spec.build(query_context(plan, workload))
        if plan.dpsgd is None or spec.runs_dpsgd:
            return query
        from fedpriv.queries.per_record import PerRecord

        return PerRecord(query, plan.layout, plan.dpsgd)

    def phase(self, index: int, query: Query) -> Phase:
        plan, settings = self.plans[index], self.plans[index].settings
        later = [other for other in self.plans[index + 1 :] if other is not self.plan]
        assert settings.top.public_seed is not None
        return Phase(
            index=index,
            name=plan.name,
            query=query,
            sampler=plan.sampler,
            schedule=plan.schedule,
            mechanism=plan.mechanism,
            summation=plan.summation,
            public_seed=settings.top.public_seed,
            client_events=plan.client_events,
            charges=functools.partial(self._charges, plan),
            reserved=self._to_everyone([cost for other in later for cost in _costs(other).items()]),
            influence=plan.influence,
            secret_sample=plan.secret_sample is not None,
            participation_cap=plan.participation_cap,
            keeps_client_state=self.phases[index].spec.keeps_client_state,
            example_clip_norm=settings.clip.norm if settings.privacy.unit == "record" else None,
            dropout=settings.faults.dropout,
        )

    def forecast(self) -> list[Guarantee]:
        """The most that the whole job can spend."""
        return statement.forecast(self.plan)

    def statement(self, facts: DataFacts) -> statement.Statement:
        lines = map(statement.phase_line, self.plans) if len(self.plans) > 1 else ()
        return dataclasses.replace(statement.statement(self.plan, facts), phases=tuple(lines))

    def summary(self, status: str, history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Its entries in `summary.json`."""
        plan, settings = self.plan, self.plan.settings
        return {
            "status": status,
            "privacy": settings.name("privacy"),
            "sampler": settings.name("sampler"),
            "population": settings.top.client,
            "cohort": settings.top.cohort,
            "noise_multiplier": settings.privacy.noise_multiplier if plan.accounts else None,
            "max_participations": plan.participation_cap,
        }

    def _charges(self, plan: Plan, cohort: np.ndarray, server_event: Event | None) -> list[Charge]:
        charges = plan.charges(cohort, server_event)
        return charges if plan is self.plan else self._to_everyone([(c.account, c.event) for c in charges])

    def _to_everyone(self, costs: Sequence[tuple[str, Event]]) -> list[Charge]:
        """A phase other than training asks every client, so every client pays, in whichever tier."""
        return [Charge(a.name, event, None) for unit, event in costs for a in self.accounts if a.unit == unit]


def _scale(plan: Plan) -> tuple[float, float]:
    """The denominator of a one-step estimate, and the std of the noise in its sum."""
    cohort, dpsgd = plan.schedule.expected_cohort, plan.dpsgd
    noise_std = plan.trust_model.sum_noise_std(cohort) * (plan.settings.clip.norm or 0.0)
    if dpsgd is None:
        return cohort, noise_std
    of_records = dpsgd.noise_multiplier * dpsgd.clip_norm * math.sqrt(cohort)
    return cohort * dpsgd.expected_batch, math.hypot(of_records, noise_std * dpsgd.expected_batch)


def query_context(plan: Plan, workload: "Workload") -> QueryContext:
    w, settings = workload, plan.settings
    parts = (settings.train, settings.server, plan.dpsgd, plan.schedule.rounds, *_scale(plan))
    return QueryContext(w.data.task, w.model, w.loss, w.example, w.device, *parts)


def make_job(settings: Settings, model: Layout, task: TaskSpec, population: int, examples: int) -> Job:
    """`examples` is the count over all clients."""
    phases, main = _listed(settings)
    trained = phases[main].spec.layout(model, task)
    plans: dict[int, Plan] = {}
    if len(phases) > 1:
        whole = sized(settings, population, examples)
        budgets = _whole_budgets(whole, trained, examples, sum(phase.budget_share or 0 for phase in phases))
        for index, phase in enumerate(phases):
            if index != main:
                layout, own = phase.spec.layout(model, task), _side_settings(whole, phase, budgets)
                plans[index] = plan = make_plan(own, layout, population, examples, name=phase.name)
                found = plan.settings.privacy.noise_multiplier, plan.settings.dpsgd.noise_multiplier
                phases[index] = dataclasses.replace(
                    phase, noise_multiplier=found[0], dpsgd_noise_multiplier=found[1]
                )
        settings = settings.changed({"phases": [dataclasses.asdict(phase) for phase in phases]})
    others = tuple(pair for plan in plans.values() for pair in _costs(plan).items())
    plans[main] = make_plan(settings, trained, population, examples, name=phases[main].name, others=others)
    for index, phase in enumerate(phases):
        requirements.satisfy(plans[index], phase.spec.needs())
    return Job(tuple(phases), tuple(plans[index] for index in range(len(phases))), main)


def _listed(settings: Settings) -> tuple[list[PhaseSettings], int]:
    entries = settings.values.get("phases") or [{"name": TRAINING, "query": {"name": TRAINING}}]
    require(len(entries) <= MOST_PHASES, f"A job has at most {MOST_PHASES} phases.")
    phases = [parse(PhaseSettings, entry, "phases") for entry in entries]
    trains = [phase.spec.trains for phase in phases]
    require(sum(trains) == 1, "A job needs exactly one phase that trains.")
    # Streams go by a phase's name, and noise that two phases shared would cancel.
    require(
        len({phase.name for phase in phases} - {"round"}) == len(phases),
        "Each phase needs a name of its own.",
    )
    shares = [phase.budget_share or math.inf for phase in phases if not phase.spec.trains]
    require(
        sum(shares) < 1, "Each phase but training needs a budget_share, and they must add up to less than 1."
    )
    return phases, trains.index(True)


def _costs(plan: Plan) -> dict[str, Event]:
    """All that a phase other than training can be charged, by unit."""
    return {a.unit: plan.first(a.name, plan.most_charged(a.name)) for a in plan.accounts}


def _whole_budgets(
    settings: Settings, layout: Layout, examples: int, shares: float
) -> dict[str, tuple[float, float]]:
    """For `privacy` and `dpsgd`: an ε, and the share of the job that it stands for.

    That is the budget, or with no budget what training's given noise will spend.
    """
    found = {}
    for budget, unit in ((settings.user_budget, "user"), (settings.record_budget, "record")):
        if budget is not None and budget.epsilon is not None:
            found[budget.key] = min([budget.epsilon, *settings.tiers.epsilons]), 1.0
        elif budget is not None:
            spent = statement.forecast(make_plan(settings, layout, settings.top.client or 1, examples))
            found[budget.key] = next(g.epsilon for g in spent if g.unit == unit), 1 - shares
    return found


def _side_settings(
    whole: Settings, phase: PhaseSettings, budgets: Mapping[str, tuple[float, float]]
) -> Settings:
    """The settings of a phase other than training."""
    fresh = Capability.INDEPENDENT_NOISE in whole.noise.provides
    changes: dict[str, Any] = {
        "phases": None,
        "rounds": phase.rounds,
        "cohort": whole.top.client,
        "weight_cap": None,
        "sampler": {"name": whole.name("sampler")},
        "clip": {"name": "fixed", "norm": phase.clip_norm},
        "codec": {"name": "none"},
        "noise": whole.values["noise"] if fresh else {"name": "gaussian"},
        "spending": {"name": "even"},
        "tiers": {},
        "hidden_state": {},
        "privacy.max_participations": None,
        "privacy.noise_multiplier": phase.noise_multiplier,
        "dpsgd.noise_multiplier": phase.dpsgd_noise_multiplier,
        "dpsgd.clip_norm": phase.clip_norm,
    }
    if whole.record_budget:
        assert whole.dpsgd.expected_batch and whole.dpsgd.sample_rate
        typical = whole.dpsgd.expected_batch / whole.dpsgd.sample_rate
        changes |= {"dpsgd.sample_rate": 1.0, "dpsgd.steps": 1, "dpsgd.expected_batch": typical}
    for key, (epsilon, of_whole) in budgets.items():
        share, delta, method = (
            (phase.budget_share or 0) / of_whole,
            getattr(whole, key).delta,
            whole.accountant,
        )
        if changes[f"{key}.noise_multiplier"] is not None:
            changes[f"{key}.epsilon"] = None
        elif method == "pure":
            changes[f"{key}.epsilon"] = epsilon * share
        else:
            noise = accountant.calibrate(Gaussian, epsilon, delta, method, key) / math.sqrt(share)
            changes[f"{key}.epsilon"] = accountant.epsilon([Gaussian(noise)], delta, method)
    return whole.changed(changes)
