"""Identities: 64-bit hashes of a user's id or of a record's content, and public random draws keyed by them.

A draw depends on one identity and the public stream alone, so adding or removing a unit changes no other's.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedpriv.core.randomness import PublicStream


def digests(items: Iterable[Any]) -> np.ndarray:
    """A uint64 for each text, or each contiguous array."""
    parts = (item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in items)
    return np.frombuffer(b"".join(hashlib.blake2b(part, digest_size=8).digest() for part in parts), "<u8")


def row_digests(array: np.ndarray) -> np.ndarray:
    return digests(map(np.ascontiguousarray, array))


def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash of each pair."""
    return _mix(_mix(first.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)) ^ second.astype(np.uint64))


def keyed(identities: np.ndarray, stream: PublicStream) -> np.ndarray:
    return combined(np.frombuffer(stream.key[:8], "<u8"), _mix(identities.astype(np.uint64)))


def uniform(identities: np.ndarray, stream: PublicStream) -> np.ndarray:
    """A number in [0, 1) for each identity."""
    return (keyed(identities, stream) >> np.uint64(11)) * 2.0**-53


def choice(identities: np.ndarray, weights: np.ndarray, stream: PublicStream) -> np.ndarray:
    """An index into `weights` for each identity, with chances in their proportion."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends / ends[-1], uniform(identities, stream), side="right")


def copy_numbers(values: np.ndarray) -> np.ndarray:
    """0 for the first of equal values, 1 for the second, and so on."""
    order = np.argsort(values, kind="stable")
    ordered, places = values[order], np.arange(len(values))
    firsts = np.where(np.concatenate([[True], ordered[1:] != ordered[:-1]]), places, 0)
    numbers = np.empty(len(values), np.int64)
    numbers[order] = places - np.maximum.accumulate(firsts)
    return numbers


def _mix(words: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
