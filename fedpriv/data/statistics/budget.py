"""What private statistics cost, and how many units they need."""

import math

from fedpriv.data.statistics.questions import Json

STEPS = (("survey", 0.45), ("refinement", 0.25), ("detail", 0.3))
"""The name of each one-round phase, and its part of what the statistics spend."""
_COUNTING_SHARE, _LEAST_SHARE, _MOST_SHARE = 0.02, 0.05, 0.3
_ENOUGH, _BARELY = 90.0, 40.0
"""Units for each standard deviation of the noise on one variable's counts, with all steps taken together."""


def budget_share(shape: Json, units: float, noise_multiplier: float) -> float:
    """The share of 1/z² that a run should spend here, where z is `noise_multiplier`.

    That is the noise on the sum, in clip norms, of one release that spent the whole budget. Where each of K
    clients adds its own noise, it is √K times a client's.
    """
    if not any(variable["needed"] for variable in shape["variables"]):
        return _COUNTING_SHARE
    wanted = (_ENOUGH * _column_noise(shape, noise_multiplier) / max(units, 1)) ** 2
    return round(min(max(wanted, _LEAST_SHARE), _MOST_SHARE), 3)


def usable(shape: Json, units: float, noise_multiplier: float) -> str | None:
    """Why private inference would not give a schema worth training on, if so. The noise is as in `budget_share`."""
    public = shape.get("public", {})
    if public.get("task") == "next_token" and public.get("tokens") == "word":
        return (
            "predicting the next word needs the words' spellings, and private statistics keep only their hashes: "
            "use data.tokens=character, a pretrained model's tokenizer, or a public data.schema"
        )
    if public.get("task") == "segmentation" and not public["classes"]:
        return "private statistics do not look for the values of masks: list them in data.classes, or in a data.schema"
    needed = math.ceil(_BARELY * _column_noise(shape, noise_multiplier) / math.sqrt(_MOST_SHARE))
    if shape["needed"] and units < needed:
        return (
            f"{units:,.0f} units are too few for private statistics at this budget, which need about {needed:,}: "
            "raise ε, use fewer columns, or give a public data.schema"
        )
    return None


def _column_noise(shape: Json, noise_multiplier: float) -> float:
    """Variables share a unit's norm. Even one needs room for its rarer values, such as ten classes."""
    variables = sum(variable["needed"] for variable in shape["variables"])
    return noise_multiplier * math.sqrt(max(variables, 8) if variables else 0.05)
