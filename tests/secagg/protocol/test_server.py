"""The server against bad replies."""

import pytest

from fedpriv.core.errors import InputError
from fedpriv.secagg.protocol import STAGES, Aborted, Graph, Server, shamir, wire
from tests.secagg.protocol.harness import Round, flip

FIELD = 2**255 - 19
ORDER_EIGHT = int.from_bytes(
    bytes.fromhex("e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800"), "little"
)


def test_bad_replies_are_refused_and_change_nothing():
    round_, other = Round(), Round()
    server, earlier = round_.server, []
    for _ in STAGES:
        replies, foreign = round_.replies(), other.replies()
        good = replies[0]
        bad = [None, "text", good + b"\0", bytes(len(good)), server.outgoing()[0], replies[1], foreign[0]]
        bad += [good[:length] for length in range(len(good))]
        bad += [flip(good, index) for index in range(wire.HEADER_BYTES)]
        assert not any(server.receive(0, reply) for reply in bad + earlier)
        assert not server.receive(99, good)
        assert server.receive(0, replies.pop(0))
        assert not server.receive(0, good)
        earlier.append(good)
        round_.deliver(replies)
        other.deliver(foreign)
    assert not server.receive(0, earlier[-1])
    round_.assert_exact(range(5))


def test_a_late_vector_is_not_added():
    round_ = Round().run(until="masked")
    replies = round_.replies()
    late = replies.pop(0)
    round_.deliver(replies)
    assert not round_.server.receive(0, late)
    round_.run().assert_exact([1, 2, 3, 4])


def test_a_client_that_dropped_cannot_come_back():
    round_ = Round().run(until="masked", shares={0})
    reply = round_.replies()[1]
    assert 0 not in round_.server.outgoing()
    assert not round_.server.receive(0, reply[:3] + bytes(8) + reply[11:])


@pytest.mark.parametrize("point", [0, 1, FIELD - 1, FIELD, FIELD + 1, ORDER_EIGHT])
def test_a_small_order_key_is_refused(point):
    round_ = Round()
    reply, key = round_.replies()[0], point.to_bytes(32, "little")
    assert not round_.server.receive(0, reply[:-32] + key)
    assert not round_.server.receive(0, reply[:-64] + key + reply[-32:])
    assert round_.server.receive(0, reply)


def test_a_duplicate_key_is_refused_however_it_is_spelt():
    round_ = Round()
    replies = round_.replies()
    assert round_.server.receive(0, replies[0])
    taken = replies[0][-32:]
    for key in (taken, taken[:-1] + bytes([taken[-1] | 0x80]), replies[1][-64:-32]):
        assert not round_.server.receive(1, replies[1][:-32] + key)


def corrupt_shares(reply):
    for index in range(wire.HEADER_BYTES, len(reply), shamir.SHARE_BYTES):
        reply = flip(reply, index + 5)
    return reply


def test_spare_shares_replace_corrupt_ones():
    round_ = Round(7).run(until="unmask", masked={6})
    replies = round_.replies()
    round_.deliver(replies | {client: corrupt_shares(replies[client]) for client in (0, 1)})
    round_.assert_exact(range(6))


def test_corrupt_shares_without_spares_abort():
    round_ = Round(7).run(until="unmask", masked={6})
    replies = round_.replies()
    with pytest.raises(Aborted, match="valid shares"):
        round_.deliver(replies | {client: corrupt_shares(replies[client]) for client in (0, 1, 2)})
    assert round_.server.survivors == list(range(6))


@pytest.mark.parametrize("dropped", [set(), {0}], ids=["seed", "mask key"])
def test_a_client_that_deals_another_secret_aborts_the_round(dropped, monkeypatch):
    round_ = Round().run(until="shares")
    replies, split = round_.replies(silent={0}), shamir.split
    monkeypatch.setattr(shamir, "split", lambda secret, *rest: split(flip(secret, 9), *rest))
    round_.deliver(replies | round_.replies(silent=replies))
    with pytest.raises(Aborted, match="committed"):
        round_.run(masked=dropped)
    with pytest.raises(Aborted):
        round_.server.total()


def test_there_is_no_total_before_the_end_and_no_stage_after_it():
    round_ = Round().run(until="unmask")
    with pytest.raises(RuntimeError, match="unmask"):
        round_.server.total()
    round_.run()
    with pytest.raises(RuntimeError, match="over"):
        round_.server.advance()
    round_.assert_exact(range(5))


@pytest.mark.parametrize(
    "change",
    [
        {"cohort": []},
        {"cohort": [1, 1, 2]},
        {"cohort": [-1, 1, 2]},
        {"graph": Graph(1, 1)},
        {"graph": Graph(2, 4)},
        {"dimension": 0},
        {"bits": 1},
        {"bits": 65},
        {"min_survivors": 0},
    ],
)
def test_bad_settings_are_refused(change):
    good = {"cohort": [0, 1, 2], "graph": Graph(2, 2), "dimension": 1, "bits": 8, "min_survivors": 1}
    with pytest.raises(InputError):
        Server(**good | change, context=b"")
