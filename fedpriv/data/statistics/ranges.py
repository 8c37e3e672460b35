"""The range, centre and spread of numbers: first a histogram of octaves, then even bins within what it found."""

import math
from typing import Any

import numpy as np

_LOWEST, _HIGHEST = -30, 50
"""Magnitudes beyond these powers of two count in the outermost octaves."""
_ZERO = _HIGHEST - _LOWEST
OCTAVES = 2 * _ZERO + 1
_POWERS = 2.0 ** np.arange(_LOWEST, _HIGHEST + 1)
_EDGES = np.concatenate([-_POWERS[::-1], _POWERS])
_BINS, _EXACT = 16, 24
"""Up to `_EXACT` whole numbers get a bin each."""
_TAIL = 0.002
"""A smaller share does not widen the range, however little noise there is."""

State = dict[str, Any]


def octave(numbers: np.ndarray) -> np.ndarray:
    steps = np.clip(np.frexp(numbers)[1] - _LOWEST, 1, _ZERO)
    return np.asarray(_ZERO + np.sign(numbers).astype(np.int64) * steps)


def from_octaves(counts: np.ndarray, noise_std: float, floor: float, whole: bool) -> State:
    """`range`, and `core`: the bounds within which it may later be narrowed. Empty if nothing stands out.

    A distant octave that passed by chance would ruin the scale, so it needs more evidence than a neighbour.
    """
    floor = max(floor, _TAIL * counts.max())
    kept = counts > max(4.3 * noise_std, floor)
    rest = np.where(kept, 0, counts)
    windows = np.convolve(rest, np.ones(3), "same") / (math.sqrt(3) * noise_std)
    peaks = windows > 4.2 if kept.any() else windows >= max(3.3, windows.max())
    kept |= (np.convolve(peaks, np.ones(3), "same") > 0) & (rest > max(1.7 * noise_std, floor))
    if not kept.any():
        return {}
    first, last = np.flatnonzero(kept)[[0, -1]].tolist()
    whole = whole and not kept[octave(np.array(-0.5)) : _ZERO].any()
    whole = bool(whole and not kept[_ZERO + 1 : octave(np.array(1.0))].any())
    weak = counts > max(2 * noise_std, floor)
    while 0 < first != _ZERO and weak[first - 1]:
        first -= 1
    while _ZERO != last < OCTAVES - 1 and weak[last + 1]:
        last += 1
    low, high = (0.0 if slot == _ZERO else float(_EDGES[slot + up]) for slot, up in ((first, 0), (last, 1)))
    if whole:
        low, high = math.floor(low), max(math.ceil(high + (high <= 0)), math.floor(low) + 2)
    elif low == high:
        high = 1.0
    core = [low, high] if last == _ZERO == first else [float(_EDGES[first + 1]), float(_EDGES[last])]
    return {
        "whole": whole,
        "range": [low, high],
        "core": core,
        "zeros": bool(2 * counts[_ZERO] > counts[kept].sum()),
    }


def edges(state: State) -> np.ndarray:
    """Of the even bins. Whole numbers have bins of a whole width, each without its upper edge."""
    low, high = state["range"]
    if not state["whole"]:
        return np.linspace(low, high, _BINS + 1)
    width = 1 if high - low <= _EXACT else math.ceil((high - low) / _BINS)
    return np.asarray(low + width * np.arange(math.ceil((high - low) / width) + 1.0))


def bin_of(numbers: np.ndarray, state: State) -> np.ndarray:
    """0 is below the range, and the last is above it."""
    cuts = edges(state)
    return np.asarray(
        np.searchsorted(cuts, numbers, "right") - ((numbers == cuts[-1]) & (not state["whole"]))
    )


def bounds(state: State) -> tuple[float, float]:
    """The least and the greatest number in the range."""
    return float(state["range"][0]), float(state["range"][1] - state["whole"])


def from_bins(state: State, counts: np.ndarray, noise_std: float, floor: float) -> State:
    """A better `range`, with `center`, `spread` and `quantiles`, from the counts of `bin_of`."""
    cuts, whole = edges(state), state["whole"]
    width, span = float(cuts[1] - cuts[0]), float(cuts[-1] - cuts[0])
    inner = counts[1:-1].copy()
    strong = max(3 * noise_std, floor, _TAIL * counts.sum())
    below, above = bool(counts[0] > strong), bool(counts[-1] > strong)
    inner[0] += below * counts[0]
    inner[-1] += above * counts[-1]
    if inner.max() < max(2 * noise_std, floor):
        return {}
    first, last = _occupied(inner, noise_std, strong)
    low, high = cuts[first], cuts[last + 1]
    # An outer octave that the survey saw, and these bins do not, keeps half of its width.
    if low >= state["core"][0]:
        low = min(low, (cuts[0] + state["core"][0]) / 2)
    if high <= state["core"][1]:
        high = max(high, (cuts[-1] + state["core"][1]) / 2)
    low, high = max(low, cuts[0]), min(high, cuts[-1])
    mass = np.where((inner > max(1.5 * noise_std, floor)) & (cuts[1:] > low) & (cuts[:-1] < high), inner, 0)
    middles = cuts[:-1] + (width - whole) / 2
    center = float(np.average(middles, weights=mass))
    variance = float(np.average((middles - center) ** 2, weights=mass)) + (width**2 - whole) / 12
    # The noise hides a tail of about one deviation's share, which may lie at the far end of the range.
    variance += min(noise_std / mass.sum(), 0.05) * max(high - whole - center, center - low) ** 2
    if "center" in state and state["spread"] < 1.4 * math.sqrt(variance) and not state["coarse"]:
        center, variance = (center + state["center"]) / 2, (variance + state["spread"] ** 2) / 2
    if below:
        low = max(low - span, 0) if low > 0 else low - span
    high += above * span
    if whole:
        low, high = math.floor(low), max(math.ceil(high), math.floor(low) + 2)
    shares = np.concatenate([[0], np.cumsum(mass + 1e-9 * mass.sum())])
    return {
        "range": [float(low), float(high)],
        "center": center,
        "spread": math.sqrt(variance),
        "coarse": bool(variance < width**2 and width > whole),
        "quantiles": np.interp(np.arange(1, _BINS) / _BINS, shares / shares[-1], cuts).tolist(),
    }


def _occupied(counts: np.ndarray, noise_std: float, strong: float) -> tuple[int, int]:
    """The first and the last bin to keep: an end is cut only where its bins, together, hold nothing."""
    found = np.flatnonzero(counts >= min(strong, counts.max()))
    margin = int(found[-1] - found[0] > 1 or counts.max() < 2 * strong)
    first, last = max(found[0] - margin, 0), min(found[-1] + margin, len(counts) - 1)

    def holds(end: np.ndarray) -> bool:
        return bool(end.sum() > max(2 * noise_std * math.sqrt(len(end)), _TAIL * counts.sum()))

    return 0 if holds(counts[:first]) else first, len(counts) - 1 if holds(counts[last + 1 :]) else last
