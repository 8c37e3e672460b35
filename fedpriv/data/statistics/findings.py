"""What `fedpriv stats` shows. Each estimate has a 95% interval for the noise.

Every unit weighs the same, and its records share that weight. An interval is about these units' true figure,
and says nothing of a wider population.
"""

import math
from typing import Any

import numpy as np

from fedpriv.data.statistics import ranges
from fedpriv.data.statistics.questions import CANDIDATES, Json, states
from fedpriv.data.tabular.words import listed, shown

_Z = 1.96
QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
WEIGHTING = "Each unit weighs the same, and its records share that weight. Intervals (95%) cover the noise."


def findings(shape: Json, released: Json) -> Json:
    """As JSON, from the last release of a query with `describe=True`. An estimate is `{value, low, high}`."""
    units = (max(released["units"], 1.0), released["units_std"])
    sizes = released["described"]["sizes"]
    found = [
        {"low": 2**octave, "high": 2 ** (octave + 1) - 1, "share": _share(count, sizes["noise_std"], *units)}
        for octave, count in enumerate(sizes["counts"])
        if count > max(3.3 * sizes["noise_std"], 0.5)
    ]
    variables = zip(shape["variables"], states(shape, released), strict=True)
    return {
        "weighting": WEIGHTING,
        "units": _estimate(*units, 0, math.inf),
        "records_per_unit": found,
        "variables": [_variable(variable, state, *units) for variable, state in variables],
    }


def _variable(variable: Json, state: Json, units: float, units_std: float) -> Json:
    described = state.get("described", {})
    head = {"name": variable["name"], "label": variable["role"] == "label", "kind": state["kind"]}
    if "bins" in described:
        return head | _numbers({**state, "range": described["bins"]["range"]}, units, units_std)
    if "shares" in described:
        counts, noise_std = described["shares"]["counts"], described["shares"]["noise_std"]
        *shares, other, missing = (_share(count, noise_std, units, units_std) for count in counts)
        values = [
            {"value": value.get("spelling"), "bucket": value["slot"] - len(CANDIDATES), "share": share}
            for value, share in zip(state["values"], shares, strict=True)
        ]
        for value in values:
            value["bucket"] = value["bucket"] if value["value"] is None else None
        values.sort(key=lambda value: -value["share"]["value"])
        return head | {"missing": missing, "values": values, "other": other}
    if state["kind"] == "tokens":
        return head | {"tokens": len(state.get("words") or state.get("characters", ()))}
    return head | {"kind": "unknown"}


def _numbers(state: Json, units: float, units_std: float) -> Json:
    bins, moments = state["described"]["bins"], state["described"]["mean"]
    counts, noise_std = np.array(bins["counts"]), bins["noise_std"]
    (signed, missing), mean_std = moments["counts"], moments["noise_std"]
    present, present_std = max(units - missing, 1.0), math.hypot(units_std, mean_std)
    low, high = ranges.bounds(state)
    mean = _ratio(signed, mean_std, present, present_std, -1)
    cuts, whole = ranges.edges(state), state["whole"]
    lows, highs = [None, *cuts.tolist()], [*cuts.tolist(), None]
    return {
        "whole": whole,
        "missing": _share(missing, mean_std, units, units_std),
        "range": [low, high],
        "mean": {key: (low + high + value * (high - low)) / 2 for key, value in mean.items()},
        "quantiles": {f"{q:g}": _quantile(q, counts, noise_std, state) for q in QUANTILES},
        "histogram": [
            {"low": start, "high": end, "share": _share(count, noise_std, present, present_std)}
            for start, end, count in zip(lows, highs, counts.tolist(), strict=True)
        ],
    }


def _quantile(q: float, counts: np.ndarray, noise_std: float, state: Json) -> Json:
    """Of the numbers clipped to the range. The interval holds every bin that the noise cannot rule out."""
    cuts, whole, below = ranges.edges(state), state["whole"], np.arange(1, len(counts))
    excess = np.cumsum(counts)[:-1] - q * counts.sum()
    margin = _Z * noise_std * np.sqrt(below * (1 - q) ** 2 + (len(counts) - below) * q**2)
    level = (np.maximum.accumulate(excess) + np.minimum.accumulate(excess[::-1])[::-1]) / 2
    value = float(np.interp(0, level, cuts))
    if state["zeros"] and np.ptp(ranges.bin_of(np.array([0, value]), state)) == 0:
        value = 0.0  # Most of that bin is exactly zero.
    low = float(cuts[excess < -margin].max(initial=cuts[0]))
    high = max(float(cuts[excess > margin].min(initial=cuts[-1])) - whole, low)
    return {"value": min(max(math.floor(value) if whole else value, low), high), "low": low, "high": high}


def _share(count: float, noise_std: float, total: float, total_std: float) -> Json:
    return _ratio(count, noise_std, total, total_std, 0)


def _ratio(count: float, noise_std: float, total: float, total_std: float, least: float) -> Json:
    """By the delta method, from independent noises. Where the total is lost in its noise, anything may hold."""
    ratio = count / total
    std = math.hypot(noise_std, min(abs(ratio), 1) * total_std) / total
    return _estimate(ratio, std if total > _Z * total_std else math.inf, least, 1)


def _estimate(value: float, std: float, least: float, most: float) -> Json:
    ends = {"value": value, "low": value - _Z * std, "high": value + _Z * std}
    return {key: float(min(max(end, least), most)) for key, end in ends.items()}


def number_text(variable: Json, number: float) -> str:
    """To a thousandth of the variable's range, or as a date."""
    if variable["kind"] == "date":
        return str(np.datetime64(int(min(max(number, -700_000), 2_900_000)), "D"))
    low, high = variable["range"]
    digits = max(0, 2 - math.floor(math.log10(high - low)))
    text = f"{number:.{digits}f}" if abs(number) < 10_000 else f"{number:,.{digits}f}"
    return text.rstrip("0").removesuffix(".") if digits else text


def interval_text(estimate: Json, variable: Json | None = None) -> str:
    """A share, or a number of `variable`."""
    value, low, high = (
        number_text(variable, estimate[key]) if variable else f"{estimate[key]:.1%}"
        for key in ("value", "low", "high")
    )
    return f"{value} ({low} to {high})"


def value_text(value: Json) -> str:
    return f"unspelt #{value['bucket']}" if value["value"] is None else shown(value["value"])


def summary(variable: Json) -> str:
    if "mean" in variable:
        mean, median = (
            interval_text(one, variable) for one in (variable["mean"], variable["quantiles"]["0.5"])
        )
        return f"mean {mean}, median {median}"
    if "values" in variable:
        frequent = [f"{value_text(value)} {interval_text(value['share'])}" for value in variable["values"]]
        return listed(frequent, 3) or "no value is frequent enough to show"
    if "tokens" in variable:
        return f"{variable['tokens']:,} frequent tokens were chosen"
    return "nothing stood out from the noise"


def lines(findings: dict[str, Any]) -> list[str]:
    """For the terminal: a line for each variable."""
    units = findings["units"]
    text = [f"Units: {units['value']:,.0f} ({units['low']:,.0f} to {units['high']:,.0f}). {WEIGHTING}"]
    for variable in findings["variables"]:
        missing = variable.get("missing")
        gaps = f"; missing {interval_text(missing)}" if missing and missing["low"] > 0 else ""
        text.append(f"{variable['name']} ({variable['kind']}): {summary(variable)}{gaps}.")
    return text
