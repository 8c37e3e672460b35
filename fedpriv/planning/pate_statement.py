"""A PATE plan in plain words."""

from typing import TYPE_CHECKING

from fedpriv.data.facts import DataFacts
from fedpriv.planning.statement import EXPERIMENT, GENERAL_LIMITS, Statement, scope_for, unit_warnings

if TYPE_CHECKING:
    from fedpriv.planning.pate import VotePlan

_DROWNED = 0.25
_NOT_COVERED = (
    "The teachers and their exact votes are not protected. They are never stored.",
    "Who took part is not hidden.",
    *GENERAL_LIMITS,
)


def statement(plan: "VotePlan", facts: DataFacts) -> Statement:
    mechanism, pooled = plan.gnmax, plan.options.teachers is not None
    whose = f"each of {plan.population:,} clients feeds one of {plan.teachers:,} teachers, drawn at random"
    whose = whose if pooled else f"each of {plan.population:,} clients trains its own teacher"
    noise = [
        f"Gaussian, {mechanism.noise_std:.4g} votes on each count, for at most {mechanism.answer_cap:,} answers, "
        "all of which are charged"
    ]
    if mechanism.threshold is not None:
        noise.append(
            f"a query is answered if its top count, with noise of {mechanism.threshold_noise_std:.4g} votes, "
            f"reaches {mechanism.threshold:.6g}; every query is charged for that"
        )
    conditional = [
        (plan.settings.top.seed is not None, EXPERIMENT),
        (
            pooled,
            "Whoever hosts a teacher sees its users' data, so this ε does not hold against those hosts.",
        ),
    ]
    of_units = unit_warnings(facts, user=True, record=False)
    return Statement(
        "The server is trusted: it sees the exact vote counts, and adds the noise.",
        f"{whose}; the teachers vote once, on {mechanism.queries:,} public examples whose labels are not used",
        tuple(noise),
        (*(text for applies, text in conditional if applies), *of_units, *facts.caveats),
        _NOT_COVERED,
        scope=scope_for(plan.settings.values, facts),
    )


def advice(plan: "VotePlan") -> list[str]:
    """Reasons to expect a poor student, known before anything is spent."""
    if plan.gnmax.noise_std <= _DROWNED * plan.teachers:
        return []
    return [
        f"Noise of {plan.gnmax.noise_std:.3g} votes drowns those of {plan.teachers:,} teachers: use more "
        "teachers, fewer pate.answers or a higher privacy.epsilon."
    ]
