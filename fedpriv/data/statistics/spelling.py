"""Spells a frequent value without a list of keys: a one-hot of the symbol at each position, and a checksum."""

import string
from urllib.parse import quote, unquote

import numpy as np

from fedpriv.data.preprocessing.hashing import bucket

LONGEST = 64
"""In symbols. A byte outside the alphabet takes three."""
_PUNCTUATION = " /<>=+,()&':"
ALPHABET = string.ascii_letters + string.digits + "_.-~%" + _PUNCTUATION
_INDEX = {symbol: index for index, symbol in enumerate(ALPHABET)}
_SIGNIFICANT = 2.5
"""Standard deviations of noise that every position must pass."""


def symbols(key: str) -> list[int]:
    """Indices in `ALPHABET`. The last is a checksum."""
    encoded = quote(key, _PUNCTUATION, errors="replace")
    return [*map(_INDEX.__getitem__, encoded), bucket(f"checksum {key}", len(ALPHABET))]


def decode(counts: np.ndarray, noise_std: float, floor: float) -> str | None:
    """From noisy counts of [positions × symbols]: the text, if each symbol stands out and the checksum fits."""
    table = counts.reshape(-1, len(ALPHABET))
    if table.max(axis=1).min() < max(_SIGNIFICANT * noise_std, floor):
        return None
    found = table.argmax(axis=1).tolist()
    key = unquote("".join(ALPHABET[index] for index in found[:-1]))
    return key if symbols(key) == found else None
