"""Key agreement (X25519, HKDF-SHA256), sealed shares (AES-256-GCM) and commitments (SHA-256).

`binding` is the digest of a round's context and terms. Every key, seal and commitment depends on it.
"""

import hashlib
import os
import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedpriv.secagg.protocol.errors import Rejected

KEY_BYTES = 32
COMMITMENT_BYTES = 32
_NONCE_BYTES = 12
SEAL_OVERHEAD = _NONCE_BYTES + 16


class KeyPair:
    """An X25519 key: a new one from the operating system, or the one with the given secret."""

    def __init__(self, secret: bytes | None = None) -> None:
        self.secret = os.urandom(KEY_BYTES) if secret is None else secret
        self._key = X25519PrivateKey.from_private_bytes(self.secret)
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        try:
            return self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise Rejected("A public key has small order.") from None


def self_mask_key(seed: bytes, binding: bytes, seat: int) -> bytes:
    return _derive(seed, binding, _label(b"self mask", seat, seat))


def pair_mask_key(agreed: bytes, binding: bytes, seat: int, other: int) -> bytes:
    """The same from both ends."""
    return _derive(agreed, binding, _label(b"pair mask", min(seat, other), max(seat, other)))


def seal_key(agreed: bytes, binding: bytes, sender: int, recipient: int) -> bytes:
    """For one direction, so that a sealed share cannot be reflected to its sender."""
    return _derive(agreed, binding, _label(b"seal", sender, recipient))


def seal(key: bytes, binding: bytes, plain: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plain, binding)


def unseal(key: bytes, binding: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], binding)
    except InvalidTag:
        raise Rejected("A neighbour's shares were altered, or sealed for someone else.") from None


def commit(value: bytes, binding: bytes) -> bytes:
    """Hides `value` only because seeds and shares are random and 256 bits long."""
    return hashlib.sha256(b"commitment" + binding + value).digest()


def _label(purpose: bytes, first: int, second: int) -> bytes:
    return purpose + struct.pack("<II", first, second)


def _derive(secret: bytes, binding: bytes, label: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=binding, info=label).derive(secret)
