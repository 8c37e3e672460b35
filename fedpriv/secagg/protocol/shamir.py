"""Shamir sharing of 32-byte secrets over the first prime above 2^256.

PyCryptodome's version multiplies in GF(2^128) one bit at a time, in Python. Sharing two secrets and
recovering one with it costs a client several times all the rest of the protocol, so this one uses
Python's own integers. Neither runs in constant time. `simulations/bench_secagg.py` times both.
"""

import math
import secrets
from collections.abc import Iterable, Mapping

PRIME = 2**256 + 297
SECRET_BYTES = 32
SHARE_BYTES = 33


def split(secret: bytes, threshold: int, seats: Iterable[int]) -> dict[int, bytes]:
    """For each seat, the value at `seat + 1` of a random polynomial whose value at 0 is the secret."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "little"))
    shares = {}
    for seat in seats:
        point, value = seat + 1, 0
        for coefficient in coefficients:
            value = value * point + coefficient
        shares[seat] = (value % PRIME).to_bytes(SHARE_BYTES, "little")
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The secret, by Lagrange interpolation. Too few shares, or a wrong one, silently give other bytes."""
    numerator, denominator = 0, 1
    for seat, share in shares.items():
        others = [other for other in shares if other != seat]
        above = int.from_bytes(share, "little") * math.prod(other + 1 for other in others)
        below = math.prod(other - seat for other in others)
        numerator = (numerator * below + above * denominator) % PRIME
        denominator = denominator * below % PRIME
    value = numerator * pow(denominator, -1, PRIME) % PRIME
    return value.to_bytes(SHARE_BYTES, "little")[:SECRET_BYTES]
