"""The one place that matches what a plan's components need with what they provide."""

import functools
import operator
from collections.abc import Iterable

from fedpriv.core.capabilities import Capability, Need
from fedpriv.core.errors import require
from fedpriv.planning.plan import Plan

_GROUPS = ("privacy", "sampler", "clip", "noise", "spending", "secagg", "codec")


def provided(plan: Plan) -> Capability:
    settings = plan.settings
    of_the_whole = {
        Capability.SECRET_SAMPLE: plan.secret_sample is not None,
        Capability.NO_AMPLIFICATION: plan.secret_sample is None,
        Capability.NO_DPSGD: settings.record_budget is None,
        Capability.LINEAR_SERVER_STEP: not settings.server.adaptive_rates,
    }
    found = [getattr(settings, group).provides for group in _GROUPS]
    return functools.reduce(operator.or_, [*found, *(name for name, holds in of_the_whole.items() if holds)])


def satisfy(plan: Plan, needs: Iterable[Need]) -> None:
    """Refuse the plan at the first need that it does not meet."""
    given, names = provided(plan), {group: plan.settings.name(group) for group in (*_GROUPS, "server")}
    for need in needs:
        require(bool(given & need.any_of), need.refusal.format(**names))


def check(plan: Plan) -> None:
    """Refuse what has no valid analysis, naming the setting to change."""
    settings = plan.settings
    settings.sampler.check(plan.schedule)
    _check_budgets(plan)
    acting = ("codec", "privacy", "sampler", "clip", "spending", "tiers", "secagg")
    for group in (*acting, "noise") if settings.user_budget else acting:
        satisfy(plan, getattr(settings, group).needs())
    settings.codec.check(plan.layout)


def can_cap(plan: Plan) -> bool:
    """Whether clients may stop contributing after a number of participations."""
    independent = Capability.INDEPENDENT_SAMPLING in plan.settings.sampler.provides
    return plan.secret_sample is None or (independent and plan.settings.record_budget is not None)


def _check_budgets(plan: Plan) -> None:
    settings = plan.settings
    require(
        settings.privacy.unit == "user" or not settings.dpsgd.given,
        "dpsgd.epsilon and dpsgd.noise_multiplier add DP-SGD beneath user-level DP. For DP-SGD alone, use "
        "privacy=local_dpsgd with privacy.epsilon.",
    )
    require(
        plan.participation_cap is None or can_cap(plan),
        "privacy.max_participations does not fit a secret sample, which charges everyone every round: "
        "remove it, or set privacy.amplification=false.",
    )
    require(
        settings.top.weight_cap is None or settings.record_budget is None,
        "weight_cap would let a client's number of records show in its update, which DP-SGD does not cover: remove it.",
    )
    require(
        not (settings.spending.filtered and plan.secret_sample)
        or (settings.accountant == "rdp" and settings.privacy.epsilon is not None),
        f"spending={settings.name('spending')} runs under a Rényi filter: give privacy.epsilon, with "
        "privacy.accountant=rdp.",
    )
    require(
        not settings.tiers.epsilons
        or (settings.tiers.factors is None) == (settings.privacy.noise_multiplier is None),
        "With tiers.epsilons, give privacy.noise_multiplier and tiers.factors together, or neither.",
    )
