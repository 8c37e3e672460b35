"""The plan in plain words: what will be protected, who is trusted, and what is not covered."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedpriv.accounting import accountant
from fedpriv.accounting.accounts import Guarantee, in_parallel, rounded_up
from fedpriv.core.capabilities import Capability
from fedpriv.data.facts import DataFacts
from fedpriv.planning.hidden_state import final_model_epsilon
from fedpriv.planning.plan import Plan

EXPERIMENT = "This is an experiment, not for release: anyone who knows the seed can remove the noise."


@dataclass(frozen=True)
class Statement:
    trust: str
    sampling: str
    noise: tuple[str, ...]
    warnings: tuple[str, ...]
    """What this run in particular leaves outside the guarantee."""
    not_covered: tuple[str, ...]
    """What every run does."""
    beside: tuple[str, ...] = ()
    """Figures that hold only under further conditions, to show beside the guarantees."""
    phases: tuple[str, ...] = ()
    """A line for each, where there are several."""


def forecast(plan: Plan) -> list[Guarantee]:
    """The most that this phase and its `others` can spend."""
    most = {}
    for account in plan.accounts:
        first, terms = functools.partial(plan.total, account.name), (account.delta, account.accountant)
        count = plan.most_charged(account.name)
        if account.cap is not None:
            count = accountant.affordable(first, account.cap, *terms, count)
        spent = (
            account.cap
            if account.cap and account.filter_order
            else accountant.epsilon([first(max(count, 1))], *terms)
        )
        most[account] = spent
    return in_parallel(most)


def runs_short(plan: Plan) -> bool:
    """Whether the budget will run out before the rounds do."""
    if plan.participation_cap is not None and plan.participation_cap < plan.schedule.even_participations:
        return True
    return any(
        accountant.epsilon([plan.total(a.name, plan.most_charged(a.name))], a.delta, a.accountant) > a.cap
        for a in plan.accounts
        if a.cap is not None
    )


def statement(plan: Plan, facts: DataFacts) -> Statement:
    private = bool(plan.accounts)
    warnings = (*_warnings(plan), *facts.caveats) if private else ()
    not_covered = _not_covered(plan) if private else ()
    return Statement(
        plan.settings.privacy.trust, _sampling(plan), _noise(plan), warnings, not_covered, _beside(plan)
    )


def phase_line(plan: Plan) -> str:
    """Phases compose, so their figures add up to more than the whole."""
    rounds, noise = plan.schedule.rounds, plan.settings.privacy.noise_multiplier
    line = f"{plan.name}: {rounds:,} round{'s' * (rounds > 1)}"
    if not plan.accounts:
        return line
    alone = forecast(dataclasses.replace(plan, others=()))[0]
    return f"{line} at noise multiplier {noise:.4g}; alone, at most {alone}"


def spending_lines(phases: Sequence[Mapping[str, Any]]) -> list[str]:
    """From `Ledger.spending`. Nothing for a job of one phase."""
    return [
        f"{phase['name']}: {phase['rounds']:,} round{'s' * (phase['rounds'] != 1)}"
        + "".join(f"; alone, {Guarantee(**entry)}" for entry in phase["guarantees"][:1])
        for phase in (phases if len(phases) > 1 else ())
    ]


def as_json(guarantees: Sequence[Guarantee]) -> list[dict[str, object]]:
    return [guarantee.to_json() for guarantee in guarantees]


def _sampling(plan: Plan) -> str:
    schedule, sampler = plan.schedule, plan.settings.sampler
    about = "" if sampler.largest_cohort(schedule) == schedule.expected_cohort else "about "
    text = (
        f"{about}{schedule.expected_cohort:,} of {schedule.population:,} clients a "
        f"round for {schedule.rounds:,} rounds (sampler={plan.settings.name('sampler')})"
    )
    if plan.secret_sample:
        text += "; who is sampled stays secret"
    elif plan.accounts:
        text += "; a client is charged each time it takes part"
    return text + (f", at most {plan.participation_cap:,} times each" if plan.participation_cap else "")


def _noise(plan: Plan) -> tuple[str, ...]:
    settings, lines = plan.settings, []
    if settings.user_budget:
        lines.append(
            f"{settings.name('noise')}, multiplier {settings.privacy.noise_multiplier:.4g}, on updates clipped to "
            f"norm {settings.clip.norm:g} (clip={settings.name('clip')})"
        )
        if Capability.EVEN_SPENDING not in settings.spending.provides:
            lines.append(f"the multiplier changes from round to round (spending={settings.name('spending')})")
    for tier in plan.tiers if settings.tiers.epsilons else ():
        share = (
            f"sampled at rate {tier.rate:.3g}" if tier.rate else f"clipped to {tier.limit:.3g} of that norm"
        )
        lines.append(f"tier {tier.index}: {(plan.membership == tier.index).sum():,} clients, {share}")
    if fewest := plan.summation.terms.min_survivors:
        colluders = settings.secagg.colluders(plan.schedule.expected_cohort)
        lines.append(
            f"a round is abandoned unseen below {fewest:,} survivors; "
            f"up to {colluders:,} of them may collude with the server"
        )
    if dpsgd := plan.dpsgd:
        lines.append(
            f"DP-SGD, multiplier {dpsgd.noise_multiplier:.4g}, on examples clipped to norm {dpsgd.clip_norm:g}; "
            f"{dpsgd.steps:,} steps a round at sampling rate {dpsgd.sample_rate:.3g}"
        )
    return tuple(lines)


def _warnings(plan: Plan) -> list[str]:
    settings = plan.settings
    conditional = [
        (settings.top.seed is not None, EXPERIMENT),
        (
            not settings.user_budget,
            "A user with several records is not protected as a whole: record-level ε is no user-level ε.",
        ),
        (
            plan.dpsgd is not None and settings.dpsgd.client_size is None,
            "DP-SGD's sampling rate comes from the clients' average size, rounded to one digit, which the "
            "guarantee does not cover. Declare a public size with dpsgd.client_size.",
        ),
        (
            plan.secret_sample is not None and settings.secagg.masked,
            "The protocol shows each client others in its cohort, so this ε does not hold against the clients "
            "themselves. privacy.amplification=false gives one that does.",
        ),
        (
            plan.summation.terms.min_survivors > 0 and not settings.secagg.masked,
            "Secure aggregation was simulated: the guarantee against the server is the one that secagg=protocol gives.",
        ),
    ]
    return [text for applies, text in conditional if applies]


def _not_covered(plan: Plan) -> tuple[str, ...]:
    return (
        *(["Which tier a user is in is public."] if plan.settings.tiers.epsilons else []),
        *([] if plan.secret_sample else ["Who took part, and when, is not hidden."]),
        "The number of clients, the held-out data and the scores measured on it are treated as public.",
        "Other runs on the same data, tuning included, spend privacy of their own.",
        "Diagnostics, timings, traffic and whether the run failed are outside the guarantee.",
    )


def _beside(plan: Plan) -> tuple[str, ...]:
    spent = final_model_epsilon(plan)
    if spent is None:
        return ()
    return (
        f"ε = {rounded_up(spent)}, δ = {plan.settings.privacy.delta:g} for each user, against someone who sees "
        f"only the model of round {plan.schedule.rounds:,} (last-iterate accounting; not against clients, nor "
        "against readers of the other rounds' scores)",
    )
