"""Shamir sharing of 32-byte secrets: PyCryptodome's, over GF(2^128), on each half of the secret.

Its field arithmetic is written in Python and is most of the protocol's cost at 100,000 parameters.
"""

from collections.abc import Mapping

from Crypto.Protocol.SecretSharing import Shamir

SECRET_BYTES = SHARE_BYTES = 32
_HALF = 16


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """`count` shares, any `threshold` of which give the secret."""
    low, high = (Shamir.split(threshold, count, half, False) for half in (secret[:_HALF], secret[_HALF:]))
    return [first + second for (_, first), (_, second) in zip(low, high, strict=True)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """From shares keyed by their index in `split`'s list. Too few, or a wrong one, give other bytes."""
    low = [(index + 1, share[:_HALF]) for index, share in shares.items()]
    high = [(index + 1, share[_HALF:]) for index, share in shares.items()]
    return Shamir.combine(low, False) + Shamir.combine(high, False)
