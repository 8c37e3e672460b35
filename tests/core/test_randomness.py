from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedpriv.core.randomness import PublicStream, SecretStream


def test_secret_bits_are_aes_of_a_counter():
    key = bytes(range(16))
    drawn = SecretStream(key + bytes(16)).generator().bit_generator.random_raw(4).tobytes()
    counters = b"".join(number.to_bytes(16, "little") for number in range(2))
    assert drawn == Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)


def test_unseeded_streams_differ_and_seeded_ones_repeat():
    assert SecretStream.create() != SecretStream.create()
    assert SecretStream.create(0) == SecretStream.create(0) != SecretStream.create(1)


def test_children_are_distinct_and_the_key_is_never_shown():
    root = SecretStream.create(0)
    keys = {root.key, PublicStream.from_seed(0).key}
    keys |= {root.child(*labels).key for labels in [(1,), ("1",), (1, 2), (12,), ("a", "b"), ("ab",)]}
    assert len(keys) == 8
    assert repr(root) == "SecretStream()"
