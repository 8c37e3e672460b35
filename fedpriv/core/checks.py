"""Range checks for settings. Each takes the key as the user types it, and lets `None` pass."""

from fedpriv.core.errors import require

_LARGEST = 10**12  # products of a few settings stay within float32


def positive(key: str, value: float | None) -> None:
    if value is not None:
        require(
            1 / _LARGEST <= value <= _LARGEST,
            f"{key}={value} is out of range: give a number above 0, from {1 / _LARGEST:g} to {_LARGEST:g}.",
        )


def between(key: str, value: float | None, low: float, high: float = _LARGEST) -> None:
    """Both ends are allowed."""
    if value is not None:
        wanted = f"of at least {low:,}" if high == _LARGEST and value < low else f"from {low:,} to {high:,}"
        require(low <= value <= high, f"{key}={value} is out of range: give a number {wanted}.")


def fraction(key: str, value: float | None, *, zero: bool = False) -> None:
    """Strictly between 0 and 1; `zero` allows 0 too."""
    if value is not None:
        require(
            0 < value < 1 or (zero and value == 0),
            f"{key}={value} is out of range: give a number {'from' if zero else 'above'} 0 and below 1.",
        )
