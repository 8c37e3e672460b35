"""Refuses combinations of parts that have no valid analysis, naming the setting to change."""

from fedpriv.core.errors import require
from fedpriv.mechanisms.clipping import Fixed
from fedpriv.mechanisms.codecs.base import Surroundings
from fedpriv.planning.plan import Plan


def check(plan: Plan) -> None:
    settings = plan.settings
    settings.sampler.check(plan.schedule)
    _check_clip(plan)
    _check_budgets(plan)
    _check_spending(plan)
    _check_tiers(plan)
    names = {
        group: settings.name(group) for group in ("privacy", "clip", "noise", "spending", "secagg", "server")
    }
    secret = plan.secret_sample is not None
    settings.codec.check(Surroundings(layout=plan.layout, secret_sample=secret, **names))


def can_cap(plan: Plan) -> bool:
    """Whether clients may stop contributing after a number of turns."""
    earned = plan.secret_sample
    return earned is None or (earned.allows_cap and plan.settings.record_budget is not None)


def _check_clip(plan: Plan) -> None:
    settings, unit = plan.settings, plan.settings.privacy.unit
    clip, noise = settings.name("clip"), settings.name("noise")
    require(
        unit is None or settings.clip.norm is not None,
        f"Without a clip no noise can hide a {unit}: use clip=fixed, with a number for clip.norm.",
    )
    require(
        unit != "record" or noise == "gaussian",
        f"privacy=local_dpsgd adds Gaussian noise at each step, so noise={noise} does not apply: use noise=gaussian.",
    )
    require(
        unit != "record" or isinstance(settings.clip, Fixed),
        f"clip={clip} acts on whole updates, and privacy=local_dpsgd clips each example: use clip=fixed.",
    )
    require(
        plan.norm_order == 2 or isinstance(settings.clip, Fixed),
        f"noise={noise} needs updates clipped in the L1 norm, which clip={clip} cannot do: use clip=fixed.",
    )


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


def _check_spending(plan: Plan) -> None:
    settings = plan.settings
    spending = f"spending={settings.name('spending')}"
    require(
        not settings.spending.uneven or plan.secret_sample is not None or settings.privacy.unit is None,
        f"{spending} needs every user to pay for every round: use privacy=central with sampler=poisson or "
        "fixed, or spending=even.",
    )
    require(
        not (settings.spending.filtered and plan.secret_sample)
        or (settings.accountant == "rdp" and settings.privacy.epsilon is not None),
        f"{spending} runs under a Rényi filter: give privacy.epsilon, with privacy.accountant=rdp.",
    )
    require(
        not (settings.spending.filtered and settings.dpsgd.given),
        f"{spending} stops at a round that depends on the data, which DP-SGD's account does not cover: "
        "use spending=even or schedule.",
    )


def _check_tiers(plan: Plan) -> None:
    settings, tiers = plan.settings, plan.settings.tiers
    if not tiers.epsilons:
        return
    for group, name in {
        "privacy": "central",
        "noise": "gaussian",
        "spending": "even",
        "codec": "none",
    }.items():
        require(
            settings.name(group) == name, f"Personal budgets (tiers.epsilons) need {group}={name}: use it."
        )
    require(
        (tiers.factors is None) == (settings.privacy.noise_multiplier is None),
        "With tiers.epsilons, give privacy.noise_multiplier and tiers.factors together, or neither.",
    )
    require(
        tiers.by != "rate" or (plan.secret_sample is not None and settings.name("sampler") == "poisson"),
        "tiers.by=rate needs a secret Poisson sample: use sampler=poisson, or tiers.by=clip.",
    )
    require(
        plan.secret_sample is None or plan.secret_sample.adjacency == "add_remove",
        "In a fixed cohort a strict user displaces one with a larger clip norm, which its tier does not cover: "
        "use sampler=poisson, or privacy.amplification=false.",
    )
    require(
        tiers.by != "clip" or not settings.clip.extra,
        "tiers.by=clip would distort the count that adapts the clip norm: use clip=fixed.",
    )
    require(not settings.dpsgd.given, "Personal budgets do not combine with DP-SGD: remove dpsgd.epsilon.")
