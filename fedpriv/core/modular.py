"""Integers modulo 2^bits, as secure aggregation sums them."""

import numpy as np


def unsigned_type(bits: int) -> np.dtype:
    """The narrowest unsigned type that holds `bits` bits."""
    return np.min_scalar_type(2**bits - 1)


def reduced(values: np.ndarray, bits: int) -> np.ndarray:
    """The residues of any integers, in [0, 2^bits)."""
    kind = unsigned_type(bits)
    return values.astype(kind) & kind.type(2**bits - 1)


def signed(residues: np.ndarray, bits: int) -> np.ndarray:
    """The representatives in [−2^(bits−1), 2^(bits−1)), as int64."""
    spare = 64 - bits
    return (residues.astype(np.int64) << spare) >> spare
