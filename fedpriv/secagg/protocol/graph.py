"""Who masks with whom, and how many shares recover a secret.

Clients take random seats on a ring, and each is joined to the `degree / 2` nearest on either side
(the Harary graph of Bell et al. 2020). A client's secrets are shared among its neighbours and itself.
Probabilities are ratios of exact integers, so a server and a device always derive the same graph.
"""

import bisect
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

from fedpriv.core.bounds import FractionOrZero
from fedpriv.core.components import checked
from fedpriv.core.errors import require

PRIVACY_BITS = 40
"""The seating exposes more than the honest survivors' sum with probability at most 2^-40 a round."""
RECOVERY_BITS = 30
"""Tolerated dropouts leave some secret short of shares with probability at most 2^-30 a round."""
MIN_DEGREE = 16
"""Fewer neighbours save little, and would not survive one dropout more than was planned for."""
MAX_DEGREE = 1024


@dataclass(frozen=True)
class Graph:
    degree: int
    """Neighbours of each client: an even number, or everyone else."""
    threshold: int
    """Shares that recover a secret, out of `degree + 1`."""

    def fits(self, cohort: int) -> bool:
        regular = self.degree == cohort - 1 or (0 < self.degree < cohort and self.degree % 2 == 0)
        return regular and self.degree <= MAX_DEGREE and 1 <= self.threshold <= self.degree + 1

    def neighbours(self, seat: int, cohort: int) -> list[int]:
        """In ascending order."""
        if self.degree == cohort - 1:
            return [other for other in range(cohort) if other != seat]
        reach = self.degree // 2
        return sorted((seat + step) % cohort for step in range(-reach, reach + 1) if step)

    def connects(self, seats: Collection[int], cohort: int) -> bool:
        """Whether `seats` form one component. It takes two gaps to cut a ring."""
        if self.degree == cohort - 1:
            return True
        ring = sorted(seats)
        gaps = [(seat - ring[index - 1]) % cohort for index, seat in enumerate(ring)]
        return sum(gap > self.degree // 2 for gap in gaps) < 2


@functools.lru_cache(maxsize=4096)
def derive_graph(cohort: int, dropout: float, collusion: float) -> Graph:
    """A sparse graph that withstands these fractions of the cohort dropping out and colluding.

    The threshold is a majority of the shares, or the nearest number that both bounds allow.
    """
    check_tolerances(dropout, collusion)
    require(cohort >= 1, f"cohort={cohort} is out of range: secure aggregation needs at least one client.")
    cohort = int(cohort)
    degrees = list(range(MIN_DEGREE, min(cohort - 1, MAX_DEGREE + 1), 2))
    if cohort - 1 <= MAX_DEGREE:
        degrees.append(cohort - 1)

    def thresholds(degree: int) -> range:
        if not _stays_connected(cohort, degree, _count(dropout, cohort) + _count(collusion, cohort)):
            return range(0)
        return range(lowest_threshold(cohort, degree, collusion), _highest(cohort, degree, dropout) + 1)

    # Bisection returns only a degree that it has tested, though rounding may hide a slightly lower one.
    found = bisect.bisect_left(degrees, True, key=lambda degree: bool(thresholds(degree)))
    require(
        found < len(degrees),
        f"secagg.dropout={dropout} with secagg.collusion={collusion} needs more than {MAX_DEGREE:,} "
        f"neighbours for each of {cohort:,} clients: lower one of them.",
    )
    degree = degrees[found]
    allowed = thresholds(degree)
    return Graph(degree, min(max((degree + 1) // 2 + 1, allowed[0]), allowed[-1]))


def check_tolerances(dropout: float, collusion: float) -> None:
    checked("secagg.dropout", dropout, FractionOrZero)
    checked("secagg.collusion", collusion, FractionOrZero)
    require(
        dropout + collusion < 1,
        f"secagg.dropout={dropout} and secagg.collusion={collusion} leave no honest survivor: "
        "keep their sum below 1.",
    )


@functools.lru_cache(maxsize=4096)
def lowest_threshold(cohort: int, degree: int, collusion: float) -> int:
    """The least threshold that the colluders among an honest client's neighbours will not reach."""
    return _most_neighbours(cohort, degree, _count(collusion, cohort), PRIVACY_BITS + 1) + 1


def _highest(cohort: int, degree: int, dropout: float) -> int:
    """The greatest threshold that the surviving holders of every secret will reach."""
    dropped = _count(dropout, cohort)
    if degree == cohort - 1:
        return cohort - dropped
    return degree - _most_neighbours(cohort, degree, dropped, RECOVERY_BITS)


def _count(share: float, cohort: int) -> int:
    """Rounded down, but not by float error: 0.29 of 100 is 29."""
    return min(math.floor(share * cohort + 1e-9), cohort - 1)


def _most_neighbours(cohort: int, degree: int, marked: int, bits: int) -> int:
    """The most of `marked` clients that any client has as neighbours, except with probability 2^-bits.

    The count for one client is hypergeometric, and a union bound covers the cohort.
    """
    unmarked = cohort - 1 - marked
    allowance = math.comb(cohort - 1, degree) // (cohort << bits)
    count = min(degree, marked)
    tail = ways = math.comb(marked, count) * math.comb(unmarked, degree - count)
    while tail <= allowance:
        ways = ways * count * (unmarked - degree + count) // ((marked - count + 1) * (degree - count + 1))
        tail += ways
        count -= 1
    return count


def _stays_connected(cohort: int, degree: int, removed: int) -> bool:
    """Whether `degree / 2` seats in a row are unlikely all to be removed, which any cut requires."""
    if degree == cohort - 1:
        return True
    run = degree // 2
    return (cohort * math.comb(removed, run)) << (PRIVACY_BITS + 1) <= math.comb(cohort, run)
