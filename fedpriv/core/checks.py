"""Range checks for settings. Each takes the key as the user types it, and lets `None` pass."""

import math
from collections.abc import Collection

from fedpriv.core.errors import InputError


def require(holds: bool, message: str) -> None:
    if not holds:
        raise InputError(message)


def positive(key: str, value: float | None) -> None:
    if value is not None:
        require(0 < value < math.inf, f"{key}={value} is out of range: give a finite number above 0.")


def between(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Both ends are allowed."""
    if value is not None:
        wanted = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        require(
            low <= value <= high and math.isfinite(value),
            f"{key}={value} is out of range: give a number {wanted}.",
        )


def fraction(key: str, value: float | None, *, zero: bool = False) -> None:
    """Strictly between 0 and 1; `zero` allows 0 too."""
    if value is not None:
        require(
            0 < value < 1 or (zero and value == 0),
            f"{key}={value} is out of range: give a number {'from' if zero else 'above'} 0 and below 1.",
        )


def one_of(key: str, value: object, choices: Collection[str]) -> None:
    if value is not None:
        require(value in choices, f"{key}={value} is not known: choose one of {', '.join(choices)}.")
