"""Sharing, masks, packing and key derivation."""

import numpy as np
import pytest
from Crypto.Cipher import AES
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedpriv.secagg.protocol import crypto, masks, shamir


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.data(), st.binary(min_size=32, max_size=32), st.integers(1, 10))
def test_a_threshold_of_shares_recovers_the_secret_and_fewer_do_not(data, secret, count):
    threshold = data.draw(st.integers(1, count))
    shares = list(enumerate(shamir.split(secret, threshold, count)))
    chosen = dict(data.draw(st.permutations(shares))[:threshold])
    assert shamir.combine(chosen) == secret
    chosen.popitem()
    assert not chosen or shamir.combine(chosen) != secret


def test_a_share_of_a_fixed_secret_is_uniform():
    octets = b"".join(shamir.split(bytes(32), 2, 2)[0] for _ in range(500))
    assert stats.chisquare(np.bincount(np.frombuffer(octets, np.uint8), minlength=256)).pvalue > 1e-9


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_a_mask_is_one_unbroken_aes_256_stream(bits):
    key, vector = bytes(range(32)), np.zeros(70_001, masks.word(bits))
    masks.apply_mask(vector, key, add=True)
    assert vector.tobytes() == AES.new(key, AES.MODE_CTR, nonce=bytes(8)).encrypt(bytes(vector.nbytes))


@pytest.mark.parametrize("bits", range(2, 65))
def test_packing_uses_exactly_the_bits(bits):
    vector = np.random.default_rng(bits).integers(0, 2**64, 13, np.uint64).astype(masks.word(bits))
    whole = sum(value % 2**bits << index * bits for index, value in enumerate(vector.tolist()))
    assert masks.pack(vector, bits) == whole.to_bytes(-(-13 * bits // 8), "little")


def test_keys_differ_by_round_purpose_and_direction():
    secret = bytes(32)
    keys = [
        key
        for binding in (b"one round", b"another")
        for key in (
            crypto.self_mask_key(secret, binding, 1),
            crypto.pair_mask_key(secret, binding, 1, 2),
            crypto.seal_key(secret, binding, 1, 2),
            crypto.seal_key(secret, binding, 2, 1),
        )
    ]
    assert len(set(keys)) == 8 and {len(key) for key in keys} == {32}
