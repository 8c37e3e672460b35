"""Vectors modulo 2^bits: masking with AES-256 in counter mode, and packing into exactly `bits` bits a number.

A vector is held in the smallest unsigned word that fits. Words wrap at a multiple of 2^bits, so it is
reduced only when it is packed or read out.
"""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_CHUNK = 1 << 15
"""Numbers handled at once: few enough to stay in cache, and a multiple of 8 so that chunks end on a byte."""
_ZEROS = memoryview(bytes(8 * _CHUNK))
_AES_BLOCK = 16


def word(bits: int) -> np.dtype:
    return np.dtype(f"<u{next(size for size in (1, 2, 4, 8) if 8 * size >= bits)}")


def apply_mask(vector: np.ndarray, key: bytes, *, add: bool) -> None:
    """Add or subtract the key's stream in place. Each key makes one mask, so the counter starts at zero."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(_AES_BLOCK))).encryptor()
    buffer = bytearray(min(len(vector), _CHUNK) * vector.itemsize + _AES_BLOCK)
    operation = np.add if add else np.subtract
    for start in range(0, len(vector), _CHUNK):
        piece = vector[start : start + _CHUNK]
        stream.update_into(_ZEROS[: piece.nbytes], buffer)
        operation(piece, np.frombuffer(buffer, vector.dtype, len(piece)), out=piece)


def packed_size(dimension: int, bits: int) -> int:
    return (dimension * bits + 7) // 8


def pack(vector: np.ndarray, bits: int) -> bytes:
    """The low `bits` bits of each word, least significant first."""
    octets = vector.view(np.uint8).reshape(len(vector), vector.itemsize)
    if bits % 8 == 0:
        return octets[:, : bits // 8].tobytes()
    pieces = []
    for start in range(0, len(vector), _CHUNK):
        digits = np.unpackbits(octets[start : start + _CHUNK], bitorder="little")
        pieces.append(np.packbits(digits.reshape(-1, 8 * vector.itemsize)[:, :bits], bitorder="little"))
    return np.concatenate(pieces).tobytes()


def add_packed(vector: np.ndarray, packed: bytes, bits: int) -> None:
    """Add a packed vector of the same length in place."""
    width = 8 * vector.itemsize
    if bits == width:
        vector += np.frombuffer(packed, vector.dtype)
        return
    for start in range(0, len(vector), _CHUNK):
        piece = vector[start : start + _CHUNK]
        octets = np.frombuffer(packed, np.uint8, packed_size(len(piece), bits), start * bits // 8)
        digits = np.zeros((len(piece), width), np.uint8)
        digits[:, :bits] = np.unpackbits(octets, count=len(piece) * bits, bitorder="little").reshape(-1, bits)
        piece += np.packbits(digits, bitorder="little").view(vector.dtype)
