"""The plan in plain words: what will be protected, who is trusted, and what is not covered."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedpriv.accounting import accountant
from fedpriv.accounting.accounts import Guarantee
from fedpriv.accounting.events import Repeated
from fedpriv.federation.plan import Plan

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


def forecast(plan: Plan) -> list[Guarantee]:
    """The most that the run can spend."""
    costs = {charge.account: charge for charge in plan.charges(np.arange(0))}
    guarantees = []
    for account in plan.accounts:
        charge, count = costs[account.name], plan.schedule.rounds
        if charge.clients is not None:
            count = min(
                count, plan.participation_cap or count, plan.settings.sampler.most_turns(plan.schedule)
            )
        if account.cap is not None:
            count = accountant.affordable(charge.event, account.cap, account.delta, account.accountant, count)
        spent = accountant.epsilon([Repeated(count, charge.event)], account.delta, account.accountant)
        guarantees += account.guarantees(spent)
    return guarantees


def runs_short(plan: Plan) -> bool:
    """Whether the budget will run out before the rounds do."""
    costs = {charge.account: charge for charge in plan.charges(np.arange(0))}
    if plan.participation_cap is not None and plan.participation_cap < plan.schedule.fair_share:
        return True
    return any(
        accountant.epsilon([Repeated(plan.schedule.rounds, costs[a.name].event)], a.delta, a.accountant)
        > a.cap
        for a in plan.accounts
        if a.cap is not None and costs[a.name].clients is None
    )


def statement(plan: Plan, data_caveats: Sequence[str]) -> Statement:
    private = bool(plan.accounts)
    warnings = (*_warnings(plan), *data_caveats) if private else ()
    not_covered = _not_covered(plan) if private else ()
    return Statement(plan.settings.privacy.trust, _sampling(plan), _noise(plan), warnings, not_covered)


def as_json(guarantees: Sequence[Guarantee]) -> list[dict[str, object]]:
    return [dataclasses.asdict(guarantee) for guarantee in guarantees]


def _sampling(plan: Plan) -> str:
    schedule, sampler = plan.schedule, plan.settings.sampler
    text = (
        f"{'' if sampler.steady else 'about '}{schedule.expected_cohort:,} of {schedule.population:,} clients a "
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
    if fewest := plan.summation.terms.min_survivors:
        lines.append(
            f"a round is abandoned unseen below {fewest:,} survivors; up to {settings.secagg.collusion:.0%} of a "
            "cohort may collude with the server"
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
            plan.secret_sample is not None and settings.secagg.shows_neighbours,
            "The protocol shows each client others in its cohort, so this ε does not hold against the clients "
            "themselves. privacy.amplification=false gives one that does.",
        ),
        (
            plan.summation.terms.min_survivors > 0 and not settings.secagg.shows_neighbours,
            "Secure aggregation was simulated: the guarantee against the server is the one that secagg=protocol gives.",
        ),
    ]
    return [text for applies, text in conditional if applies]


def _not_covered(plan: Plan) -> tuple[str, ...]:
    return (
        *(["The average number of records per client is treated as public."] if plan.dpsgd else []),
        *([] if plan.secret_sample else ["Who took part, and when, is not hidden."]),
        "The number of clients, the held-out data and the scores measured on it are treated as public.",
        "Other runs on the same data, tuning included, spend privacy of their own.",
        "Diagnostics, timings, traffic and whether the run failed are outside the guarantee.",
    )
