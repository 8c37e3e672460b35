"""Other readings of a ledger's events: at other values of δ, and by other accountants."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from fedpriv.accounting.accountant import ACCOUNTANTS, epsilon
from fedpriv.accounting.events import Event, Repeated
from fedpriv.core.errors import InputError

BASIC = "basic"


def curve(events: Sequence[Event], delta: float, accountant: str) -> list[tuple[float, float]]:
    """(δ, ε) at powers of ten on both sides of `delta`. Every point holds at once."""
    deltas = [delta * 10.0**power for power in range(-4, 3)]
    points = [(d, epsilon(events, d, accountant)) for d in deltas if 0 < d <= max(delta, 0.1)]
    return [(d, spent) for d, spent in points if math.isfinite(spent)]


def by_accountant(events: Sequence[Event], delta: float) -> dict[str, float | None]:
    """ε under basic composition and each accountant. `None` where one has no analysis of an event."""
    return {BASIC: _basic(events, delta)} | {name: _tried(events, delta, name) for name in ACCOUNTANTS}


def _basic(events: Sequence[Event], delta: float) -> float | None:
    """Each release gets an equal share of δ and its tightest ε at that share, and those ε are added up."""
    counts = _releases(events)
    total = 0.0
    for event, count in counts.items():
        bounds = [_tried([event], delta / counts.total(), name) for name in ACCOUNTANTS]
        if all(bound is None for bound in bounds):
            return None
        total += count * min(bound for bound in bounds if bound is not None)
    return total


def _releases(events: Iterable[Event]) -> Counter[Event]:
    counts: Counter[Event] = Counter()
    for event in events:
        times = 1
        while isinstance(event, Repeated):
            times, event = times * event.count, event.event
        counts[event] += times
    return counts


def _tried(events: Sequence[Event], delta: float, accountant: str) -> float | None:
    with contextlib.suppress(InputError):
        if math.isfinite(spent := epsilon(events, delta, accountant)):
            return spent
    return None
