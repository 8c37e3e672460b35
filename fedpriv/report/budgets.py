"""Other readings of a ledger's events: at other values of δ, and by other accountants."""

import contextlib
import math
from collections.abc import Sequence

from fedpriv.accounting.accountant import METHODS, epsilon
from fedpriv.accounting.events import Event, Gaussian, counted
from fedpriv.core.errors import InputError

BASIC = "basic"
_USUAL_DELTA = 1e-5
_MOST_FOR_PLD = 4
"""Distinct events. Each takes PLD a good part of a second, and a noise schedule has one a round."""


def curve(events: Sequence[Event], delta: float, accountant: str) -> tuple[str, list[tuple[float, float]]]:
    """The accountant that drew it, and (δ, ε) at powers of ten around `delta`. Every point holds at once."""
    methods = _affordable(events)
    wanted = "pld" if accountant == "pure" else accountant
    method = wanted if wanted in methods else "rdp"
    deltas = [(delta or _USUAL_DELTA) * 10.0**power for power in range(-4, 3)]
    points = [(d, _tried(events, d, method)) for d in deltas if 0 < d <= max(delta, 0.1)]
    return method, [(d, spent) for d, spent in points if spent is not None]


def by_accountant(events: Sequence[Event], delta: float, accountant: str) -> dict[str, float | None]:
    """ε under basic composition and each accountant. `None` where one has no analysis of an event at this δ.

    One that would be slow is left out, unless it is the run's own `accountant`.
    """
    methods = _affordable(events)
    found = {name: _tried(events, delta, name) for name in METHODS if name in (*methods, accountant)}
    if found["pure"] is None:
        del found["pure"]
    return {BASIC: _basic(events, delta, methods)} | found


def worst_curve(
    pools: Sequence[Sequence[Event]], delta: float, accountant: str
) -> tuple[str, list[tuple[float, float]]]:
    """`curve`, with the largest ε among pools of units that were charged these events."""
    if not pools:
        return "", []
    methods, points = zip(*(curve(events, delta, accountant) for events in pools), strict=True)
    curves = [dict(one) for one in points]
    shared = [d for d in curves[0] if all(d in one for one in curves)]
    return methods[0], [(d, max(one[d] for one in curves)) for d in shared]


def worst_by_accountant(
    pools: Sequence[Sequence[Event]], delta: float, accountant: str
) -> dict[str, float | None]:
    """`by_accountant`, with the largest ε among the pools."""
    each = [by_accountant(events, delta, accountant) for events in pools]
    shared = [name for name in each[0] if all(name in one for one in each)] if each else []
    return {
        name: None if any(one[name] is None for one in each) else max(one[name] or 0.0 for one in each)
        for name in shared
    }


def _affordable(events: Sequence[Event]) -> list[str]:
    costly = sum(not isinstance(event, Gaussian) for event in counted(events))
    return [name for name in METHODS if name != "pld" or costly <= _MOST_FOR_PLD]


def _basic(events: Sequence[Event], delta: float, methods: Sequence[str]) -> float | None:
    """Each release gets an equal share of δ and its tightest ε at that share, and those ε are added up."""
    counts = counted(events)
    share, total = delta / sum(counts.values()), 0.0
    for event, count in counts.items():
        bounds = [bound for name in methods if (bound := _tried([event], share, name)) is not None]
        if not bounds:
            return None
        total += count * min(bounds)
    return total


def _tried(events: Sequence[Event], delta: float, accountant: str) -> float | None:
    with contextlib.suppress(InputError):
        if math.isfinite(spent := epsilon(events, delta, accountant)):
            return spent
    return None
