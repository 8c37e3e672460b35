"""Hash buckets, by which a schema can keep a value without holding its spelling."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np


def bucket(key: str, buckets: int) -> int:
    """From 0 to `buckets` − 1, the same on every machine. The hash is public, so it hides no guessable key.

    The key of a table's category or class is its `category_key`, that of any other class its `compact_key`,
    and that of a token the token itself.
    """
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") % buckets


def bucket_positions(keys: Iterable[str], buckets: int, kept: Sequence[int]) -> np.ndarray:
    """The position of each key's bucket in `kept`, or −1."""
    positions = {number: position for position, number in enumerate(kept)}
    return np.array([positions.get(bucket(key, buckets), -1) for key in keys], np.int64)
