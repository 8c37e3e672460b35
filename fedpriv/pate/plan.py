"""The plan of a PATE run: how many teachers, queries and answers, and how much noise. All from public numbers."""

import bisect
import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

from fedpriv.accounting import accountant
from fedpriv.accounting.accounts import Account, Charge, Guarantee
from fedpriv.accounting.events import Event, Gaussian
from fedpriv.core.components import parse
from fedpriv.core.errors import one_of, require
from fedpriv.pate.gnmax import ConfidentGnMax
from fedpriv.pate.options import MAX_COUNTS, MAX_TEACHERS, PateSettings
from fedpriv.planning.settings import Settings
from fedpriv.runs.public import PublicSplit
from fedpriv.runs.workload import Workload
from fedpriv.secagg.base import Summation, SumTerms

_NOISE_SHARE = 0.05
"""By default, as many answers are given as keep their noise at this share of the teachers,"""
_ANSWERS_A_CLASS = (10, 100)
"""within these bounds."""
_QUERIES_AN_ANSWER = 2


@dataclass(frozen=True)
class PatePlan:
    """Settings in which nothing is left to choose."""

    settings: Settings
    classes: int

    @cached_property
    def options(self) -> PateSettings:
        return parse(PateSettings, self.settings.values.get("pate", {}), "pate")

    @property
    def population(self) -> int:
        assert self.settings.top.client is not None
        return self.settings.top.client

    @property
    def teachers(self) -> int:
        return self.options.teachers or self.population

    @cached_property
    def account(self) -> Account:
        budget = self.settings.privacy
        assert budget.delta is not None and budget.accountant is not None
        return Account(
            "user", "user", ("others",), "replace_one", budget.delta, budget.accountant, budget.epsilon
        )

    @cached_property
    def mechanism(self) -> ConfidentGnMax:
        assert self.options.answers and self.settings.privacy.noise_multiplier
        return self.mechanism_with(self.options.answers, self.settings.privacy.noise_multiplier)

    def mechanism_with(self, answers: int, noise_std: float) -> ConfidentGnMax:
        options = self.options
        if options.threshold is None:
            return ConfidentGnMax(answers, answers, noise_std, None, 0.0)
        queries = options.queries or _QUERIES_AN_ANSWER * answers
        threshold = options.threshold * self.teachers
        return ConfidentGnMax(queries, answers, noise_std, threshold, options.threshold_noise * noise_std)

    @cached_property
    def summation(self) -> Summation:
        secagg = self.settings.secagg
        bits = secagg.bits if secagg.modular else None
        # Insisting means that no teacher's silence can decide whether there are answers at all.
        terms = SumTerms(self.mechanism.queries * self.classes, bits, min_survivors=0, insist=True)
        return secagg.summation(terms, self.teachers)

    def charges(self, events: tuple[Event, ...]) -> list[Charge]:
        """Everyone pays, whether or not their teacher votes."""
        return [Charge(self.account.name, event, None) for event in events]

    def cost(self, mechanism: ConfidentGnMax) -> float:
        return accountant.epsilon(mechanism.events, self.account.delta, self.account.accountant)

    def forecast(self) -> list[Guarantee]:
        return self.account.guarantees(self.cost(self.mechanism))


def check(settings: Settings) -> None:
    """What can be refused before any data is read."""
    options, split = parse(PateSettings, settings.values.get("pate", {}), "pate"), PublicSplit.of(settings)
    require(
        settings.name("privacy") == "central",
        f"privacy={settings.name('privacy')} does not apply to PATE, whose server adds the noise: remove it.",
    )
    one_of("privacy.accountant", settings.privacy.accountant, ("rdp", "pld"))
    require(split.fraction > 0, "PATE's teachers vote on public data: set public.fraction above 0.")
    require(not split.epochs, "PATE does not use the public labels: remove public.epochs.")
    require(
        options.threshold is not None
        or options.queries is None
        or options.answers in (None, options.queries),
        f"Without a threshold every query is answered, so pate.queries={options.queries} and "
        f"pate.answers={options.answers} disagree: give one of them, or set pate.threshold.",
    )
    require(
        (options.answers or 0) <= (options.queries or math.inf),
        f"pate.answers={options.answers} is more than pate.queries={options.queries}: lower it.",
    )


def make_plan(settings: Settings, workload: Workload) -> PatePlan:
    """Planning a plan's own settings again changes nothing."""
    task, population = workload.data.task, workload.data.clients.population
    require(
        task.kind == "classification" and workload.example[1].ndim == 1,
        "PATE's teachers vote for one class an example, which does not fit this task: use fedpriv simulate.",
    )
    assert workload.public is not None
    plan = PatePlan(_sized(settings, workload, population), task.outputs)
    queries, answers = _counted(plan, len(workload.public.x))
    noise_std = plan.settings.privacy.noise_multiplier or _calibrated(plan, queries, answers)
    options = dataclasses.replace(plan.options, queries=queries, answers=answers)
    chosen = {"pate": dataclasses.asdict(options), "privacy.noise_multiplier": noise_std}
    plan = PatePlan(plan.settings.changed(chosen), task.outputs)
    cost, cap = plan.cost(plan.mechanism), plan.account.cap
    require(
        cost <= (cap or math.inf),
        f"{answers:,} answers to {queries:,} queries at privacy.noise_multiplier={noise_std:g} cost ε = {cost:.3g}, "
        f"more than privacy.epsilon={cap}: raise either, ask for fewer, or set privacy.epsilon=null for no cap.",
    )
    _ = plan.summation  # building it runs its own checks
    return plan


def _sized(settings: Settings, workload: Workload, population: int) -> Settings:
    teachers = settings.values.get("pate", {}).get("teachers") or population
    require(
        teachers <= population, f"pate.teachers={teachers} is more than the {population:,} clients: lower it."
    )
    require(
        teachers <= MAX_TEACHERS,
        f"{population:,} clients are too many to be a teacher each: set pate.teachers to at most {MAX_TEACHERS:,}.",
    )
    # A count that wrapped around would let one vote move it by the whole modulus.
    bits, lost = max(4, teachers.bit_length()), settings.faults.dropout
    require(
        (settings.secagg.bits or bits) >= bits,
        f"secagg.bits={settings.secagg.bits} cannot count the votes of {teachers:,} teachers: use at least {bits}.",
    )
    defaults = {
        "privacy.delta": accountant.checked_delta("privacy.delta", settings.privacy.delta, population),
        "privacy.accountant": "rdp",
        "train.lr": getattr(workload.model, "local_lr", 0.1),
    }
    if settings.secagg.modular:
        tolerated = min(max(0.1, lost + 3 * math.sqrt(lost * (1 - lost) / teachers)), 0.9)
        defaults |= {"secagg.bits": bits, "secagg.dropout": round(tolerated, 3)}
    return settings.changed({"client": population, "cohort": population, "rounds": 1}).filled(defaults)


def _counted(plan: PatePlan, public: int) -> tuple[int, int]:
    """The number of queries, and the cap on answers."""
    options, given_noise = plan.options, plan.settings.privacy.noise_multiplier
    room = min(public, MAX_COUNTS // plan.classes)
    for key, count in (("queries", options.queries), ("answers", options.answers)):
        require(
            (count or 0) <= public,
            f"pate.{key}={count} is more than the {public:,} public examples: lower it, or raise public.fraction.",
        )
        require((count or 0) <= room, f"pate.{key}={count} makes too long a ballot: use at most {room:,}.")
    if options.threshold is None and options.queries:
        return options.queries, options.queries
    answers = options.answers
    if answers is None:
        most = options.queries or (room if options.threshold is None else max(room // _QUERIES_AN_ANSWER, 1))
        noise_std, cap = given_noise or _NOISE_SHARE * plan.teachers, plan.account.cap or math.inf
        affordable = bisect.bisect_left(
            range(1, most + 1), True, key=lambda count: plan.cost(plan.mechanism_with(count, noise_std)) > cap
        )
        low, high = (1, most) if given_noise else (each * plan.classes for each in _ANSWERS_A_CLASS)
        answers = min(max(affordable, low), high, most)
    return min(plan.mechanism_with(answers, 1.0).queries, room), answers


def _calibrated(plan: PatePlan, queries: int, answers: int) -> float:
    """Gaussian releases compose to one Gaussian, whose multiplier is the same for any number of answers."""
    terms = plan.account
    assert terms.cap is not None
    unit = dataclasses.replace(plan.mechanism_with(answers, 1.0), queries=queries)
    noise_std = (
        accountant.calibrate(Gaussian, terms.cap, terms.delta, terms.accountant) * unit.signal_to_noise
    )
    while (
        plan.cost(dataclasses.replace(plan.mechanism_with(answers, noise_std), queries=queries)) > terms.cap
    ):
        noise_std *= 1.001
    return noise_std
