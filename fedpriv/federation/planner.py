"""Fills in every setting that was left null, and refuses what has no valid analysis, before round one."""

import math
from collections.abc import Callable
from typing import Any

from fedpriv.accounting import accountant
from fedpriv.accounting.events import Event, Repeated
from fedpriv.core.checks import require
from fedpriv.core.vectors import Layout
from fedpriv.federation.modes import Budget
from fedpriv.federation.plan import Plan
from fedpriv.federation.settings import Settings
from fedpriv.mechanisms.clippers import Fixed


def make_plan(settings: Settings, layout: Layout, population: int, examples: int) -> Plan:
    """Planning a plan's own settings again changes nothing. `examples` is the count over all clients."""
    plan = Plan(_sized(settings, population, examples), layout)
    _check(plan)
    plan = Plan(plan.settings.changed(_budgets(plan)), layout)
    plan = Plan(plan.settings.filled(_rates(plan)), layout)
    _ = plan.summation  # building the parts runs their own checks
    return plan


def _sized(settings: Settings, population: int, examples: int) -> Settings:
    cohort = settings.top.cohort or settings.privacy.default_cohort(population)
    require(cohort <= population, f"cohort={cohort} is more than the {population:,} clients: lower it.")
    lost = settings.faults.dropout
    defaults: dict[str, Any] = {
        "cohort": cohort,
        "secagg.dropout": round(min(max(0.1, lost + 3 * math.sqrt(lost * (1 - lost) / cohort)), 0.9), 3),
    }
    for budget, units in ((settings.user_budget, population), (settings.record_budget, examples)):
        if budget is not None:
            defaults[f"{budget.key}.delta"] = accountant.checked_delta(
                f"{budget.key}.delta", budget.delta, units
            )
    if settings.record_budget:
        typical = examples / population
        rate = settings.dpsgd.sample_rate or min(1.0, settings.train.batch_size / typical)
        defaults["dpsgd.sample_rate"] = rate
        defaults["dpsgd.steps"] = settings.train.epochs * max(1, round(1 / rate))
        defaults["dpsgd.expected_batch"] = rate * typical
    return settings.changed({"client": population}).filled(defaults)


def _check(plan: Plan) -> None:
    settings, unit = plan.settings, plan.settings.privacy.unit
    settings.sampler.check(plan.schedule)
    require(
        unit is None or settings.clip.norm is not None,
        f"Without a clip no noise can hide a {unit}: use clip=fixed, with a number for clip.norm.",
    )
    require(
        unit != "record" or isinstance(settings.clip, Fixed),
        f"clip={settings.name('clip')} acts on whole updates, and privacy=local_dpsgd clips each example: "
        "use clip=fixed.",
    )
    require(
        unit == "user" or not settings.dpsgd.given,
        "dpsgd.epsilon and dpsgd.noise_multiplier add DP-SGD beneath user-level DP. For DP-SGD alone, use "
        "privacy=local_dpsgd with privacy.epsilon.",
    )
    require(
        plan.participation_cap is None or _can_cap(plan),
        "privacy.max_participations does not fit a secret sample, which charges everyone every round: "
        "remove it, or set privacy.amplification=false.",
    )


def _can_cap(plan: Plan) -> bool:
    earned = plan.secret_sample
    return earned is None or (earned.allows_cap and plan.settings.record_budget is not None)


def _budgets(plan: Plan) -> dict[str, Any]:
    """The noise multipliers, and the cap on participations that keeps every client within every budget."""
    settings, rounds, method = plan.settings, plan.schedule.rounds, plan.settings.privacy.accountant

    def user_event(noise_multiplier: float) -> Event:
        event = plan.placement(noise_multiplier).event
        assert event is not None
        return plan.sampled(event)

    # Each budget, what one charge to it is, and whether a client pays only when it takes part.
    spending: list[tuple[Budget, Callable[[float], Event], bool]] = []
    if settings.user_budget:
        spending.append((settings.user_budget, user_event, plan.secret_sample is None))
    if settings.record_budget:
        spending.append((settings.record_budget, lambda z: plan.dpsgd_with(z).event, _can_cap(plan)))

    cap = plan.participation_cap and min(plan.participation_cap, rounds)
    if cap is None and any(by_turn and budget.noise_multiplier is None for budget, _, by_turn in spending):
        cap = plan.schedule.fair_share
    for budget, event, by_turn in spending:
        if budget.noise_multiplier is not None:
            turns = _affordable(budget, event(budget.noise_multiplier), method, (by_turn and cap) or rounds)
            cap = turns if by_turn else cap
    changes: dict[str, Any] = {"privacy.max_participations": cap}
    for budget, event, by_turn in spending:
        if budget.noise_multiplier is None:
            changes[f"{budget.key}.noise_multiplier"] = _calibrated(
                budget, event, method, (by_turn and cap) or rounds
            )
    return changes


def _calibrated(budget: Budget, event: Callable[[float], Event], method: str, count: int) -> float:
    assert budget.epsilon is not None and budget.delta is not None
    return accountant.calibrate(
        lambda z: Repeated(count, event(z)), budget.epsilon, budget.delta, method, budget.key
    )


def _affordable(budget: Budget, event: Event, method: str, most: int) -> int:
    assert budget.delta is not None
    once = accountant.epsilon([event], budget.delta, method)
    require(
        once <= (budget.epsilon or math.inf) and math.isfinite(once),
        f"One round at {budget.key}.noise_multiplier={budget.noise_multiplier} costs ε = {once:.3g}, more than "
        f"{budget.key}.epsilon={budget.epsilon}: raise either, or set {budget.key}.epsilon=null for no cap.",
    )
    return (
        most
        if budget.epsilon is None
        else accountant.affordable(event, budget.epsilon, budget.delta, method, most)
    )


def _rates(plan: Plan) -> dict[str, Any]:
    """Learning rates that suit the noise. They depend on public settings alone."""
    schedule, dpsgd = plan.schedule, plan.dpsgd
    cohort = schedule.expected_cohort
    local_rate = plan.settings.train.lr or 0.1
    drift = plan.mechanism.placement.sum_noise_std(cohort) / cohort * math.sqrt(schedule.rounds)
    if dpsgd and not drift:
        step_noise = local_rate * dpsgd.clip_norm * dpsgd.noise_multiplier / dpsgd.expected_batch
        drift = step_noise * math.sqrt(dpsgd.steps * schedule.rounds / cohort) / 0.2
    return {"train.lr": local_rate, "server.lr": float(f"{plan.settings.server.default_lr(drift):.3g}")}
