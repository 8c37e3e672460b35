"""What a client refuses, and what it keeps and reveals."""

import contextlib
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.core.errors import InputError
from fedpriv.secagg.protocol import STAGES, ClientLimits, Graph, Rejected, derive_graph, wire
from fedpriv.secagg.protocol.state import ProtocolState
from tests.secagg.protocol.harness import CONTEXT, Round, flip

SEED, MASK_KEY = bytes([wire.SEED]), bytes([wire.MASK_KEY])


class Pending:
    """Client 0 of five, about to answer a stage, with the server's message open for editing."""

    def __init__(self, stage, **settings):
        self.stage = stage
        self.round = Round(**settings).run(until=stage)
        self.message = self.round.server.outgoing()[0]

    def table(self):
        reader = wire.Reader(self.message[wire.HEADER_BYTES + 4 * (self.stage == "unmask") :])
        return reader.table({"shares": 64, "masked": wire.SEALED_BYTES, "unmask": 1}[self.stage], range(5))

    def with_body(self, *body):
        return self.message[: wire.HEADER_BYTES] + b"".join(body)

    def ask(self, message=None, **changes):
        return self.round.ask(0, self.stage, self.message if message is None else message, **changes)

    def refuses(self, reason, message=None, **changes):
        with pytest.raises(Rejected, match=reason):
            self.ask(message, **changes)


@pytest.fixture(scope="module", params=STAGES)
def pending(request):
    return Pending(request.param)


def test_malformed_messages(pending):
    message = pending.message
    for length in range(len(message)):
        pending.refuses("cut short", message[:length])
    for index in range(wire.HEADER_BYTES):
        pending.refuses(None, flip(message, index))
    pending.refuses("too long", message + b"\0")
    pending.refuses("too long", message + bytes(wire.MAX_REQUEST_BYTES))
    pending.refuses("not bytes", "text")
    pending.refuses("format 2", b"\2" + message[1:])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 500), st.integers(0, 8), st.binary(max_size=8))
def test_any_edit_gives_a_reply_or_a_refusal(pending, start, removed, inserted):
    start %= len(pending.message)
    with contextlib.suppress(Rejected):
        _, state = pending.ask(pending.message[:start] + inserted + pending.message[start + removed :])
        assert ProtocolState.decode(state).answered == pending.stage


def test_a_message_for_another_client_round_or_width(pending):
    pending.refuses("another client", pending.round.server.outgoing()[1])
    pending.refuses("another run or round", context=b"run 7, round 4")
    pending.refuses("16-bit", bits=32)


def test_only_the_next_stage_of_the_same_attempt_is_answered():
    round_, messages, states = Round(), [], [None]
    for _ in STAGES:
        messages.append(round_.server.outgoing()[0])
        round_.deliver(round_.replies())
        states.append(round_.states[0])
    for index, (stage, message) in enumerate(zip(STAGES, messages, strict=True)):
        for state in states[:index] + states[index + 1 :]:
            with pytest.raises(Rejected, match="answered already"):
                round_.ask(0, stage, message, state=state)
        for wrong in {*STAGES, "other"} - {stage}:
            with pytest.raises(Rejected, match="stage"):
                round_.ask(0, wrong, message, state=states[index])
        if index:
            with pytest.raises(Rejected, match="another run or round"):
                round_.ask(0, stage, Pending(stage).message, state=states[index])


def test_a_new_attempt_gets_new_keys():
    first, second = Pending("keys"), Pending("keys")
    reply, state = first.ask()
    replies = [reply, first.ask()[0], second.ask(state=state)[0]]
    assert len({key for reply in replies for key in (reply[-64:-32], reply[-32:])}) == 6


def test_a_damaged_or_foreign_state():
    pending = Pending("masked")
    state = pending.round.states[0]
    for damaged in (b"", state[:-1], flip(state, 200)):
        pending.refuses("damaged", state=damaged)
    pending.refuses("out of order", state=pending.round.states[1])


def test_a_cohort_below_the_policy():
    Pending("keys").refuses("cohort of 5", policy=ClientLimits(6, 1, 0.2, 0.0))
    Pending("keys").refuses("cohort of 5", policy=ClientLimits(1, 6, 0.2, 0.0))
    assert Pending("keys").ask(policy=ClientLimits(5, 5, 0.2, 0.0))


def test_a_graph_below_the_policy():
    def offer(graph):
        return Pending("keys", clients=200, dropout=0.1, collusion=0.2, graph=graph)

    least = derive_graph(200, 0.1, 0.2)
    assert offer(least).ask() and offer(Graph(199, 100)).ask()
    offer(replace(least, degree=least.degree - 2)).refuses("degree of")
    offer(replace(least, threshold=least.threshold - 1)).refuses("threshold of")
    offer(replace(least, degree=199)).refuses("threshold of .* minimum of 41")


@pytest.mark.parametrize(
    ("change", "seat", "reason"),
    [
        ({}, 5, "contradict"),
        ({"cohort": 0}, 0, "contradict"),
        ({"dimension": 0}, 0, "contradict"),
        ({"graph": Graph(3, 3)}, 0, "contradict"),
        ({"graph": Graph(4, 6)}, 0, "contradict"),
        ({"cohort": 2**32 - 1, "graph": Graph(2**32 - 2, 2**31)}, 0, "contradict"),
        ({"cohort": 2**32 - 1}, 0, "neighbours for each"),
    ],
)
def test_impossible_terms(change, seat, reason):
    terms = replace(wire.ProtocolParameters(bytes(16), 5, Graph(4, 3), 6, 16), **change)
    message = (
        wire.header("keys", wire.REQUEST, 0, terms.binding(CONTEXT)) + terms.encode() + wire.number(seat)
    )
    Pending("keys").refuses(reason, message, policy=ClientLimits(1, 1, 0.5, 0.45))


@pytest.mark.parametrize("values", [(0, 1, 0.1, 0.1), (1, 0, 0.1, 0.1), (1, 1, 0.6, 0.4)])
def test_an_impossible_policy(values):
    with pytest.raises(InputError, match="secagg"):
        ClientLimits(*values)


def test_bad_public_keys():
    pending = Pending("shares")
    keys = pending.table()
    first, second = list(keys)[:2]
    own = wire.Reader(pending.round.server.outgoing()[1][wire.HEADER_BYTES :]).table(64, range(5))
    for reason, pair in [
        ("twice", keys[second]),
        ("twice", own[pending.round.ring.index(0)]),
        ("small order", bytes(32) + keys[first][32:]),
        ("small order", keys[first][:32] + bytes(32)),
    ]:
        pending.refuses(reason, pending.with_body(wire.table(keys | {first: pair})))


@pytest.mark.parametrize("stage", ["shares", "masked"])
def test_too_few_neighbours_or_a_stranger(stage):
    pending = Pending(stage)
    seat, value = pending.table().popitem()
    pending.refuses("too few", pending.with_body(wire.table({seat: value})))
    for stranger in (99, pending.round.ring.index(0)):
        pending.refuses("stranger", pending.with_body(wire.table({seat: value, stranger: value})))


def test_altered_swapped_or_reflected_shares():
    pending = Pending("masked")
    sealed = pending.table()
    first, second = list(sealed)[:2]
    relayed = pending.round.server.outgoing()[pending.round.ring[first]][wire.HEADER_BYTES :]
    reflected = wire.Reader(relayed).table(wire.SEALED_BYTES, range(5))[pending.round.ring.index(0)]
    for box in (flip(sealed[first], 20), sealed[second], reflected):
        pending.refuses("altered", pending.with_body(wire.table(sealed | {first: box})))


@pytest.mark.parametrize("vector", [None, np.zeros(5, int), np.zeros((1, 6), int), np.zeros(6)])
def test_a_vector_of_the_wrong_kind(vector):
    Pending("masked").refuses("6 integers", vector=vector)


def test_the_callers_vector_is_left_alone():
    vector = np.arange(6, dtype=np.uint64)
    Pending("masked", bits=64).ask(vector=vector)
    assert vector.tolist() == list(range(6))


def test_one_secret_of_each_neighbour_is_revealed_and_never_both():
    pending = Pending("unmask")
    wanted, held = pending.table(), ProtocolState.decode(pending.round.states[0]).held
    dropped = min(wanted)
    reply, state = pending.ask(pending.with_body(wire.number(4), wire.table(wanted | {dropped: MASK_KEY})))
    for seat, shares in held.items():
        assert (shares[:32] in reply, shares[32:] in reply) == (seat != dropped, seat == dropped)
    pending.refuses("answered already", state=state)
    both = [wire.number(dropped), SEED, wire.number(dropped), MASK_KEY]
    pending.refuses("twice", pending.with_body(wire.number(4), wire.number(2), *both))
    for table in (wanted | {dropped: b"\2"}, {dropped: SEED}):
        pending.refuses("exactly one", pending.with_body(wire.number(4), wire.table(table)))


def test_too_few_or_miscounted_survivors():
    pending = Pending("unmask", min_survivors=2)
    wanted = pending.table()

    def request(survivors, dropped):
        table = wanted | dict.fromkeys(list(wanted)[:dropped], MASK_KEY)
        return pending.with_body(wire.number(survivors), wire.table(table))

    pending.refuses("minimum of 5", request(4, 1), policy=ClientLimits(1, 5, 0.2, 0.0))
    pending.refuses("contradicts", request(5, 1))
    pending.refuses("contradicts", request(3, 1))
    pending.refuses("too few for a threshold", request(2, 3))


def test_the_last_state_holds_only_what_the_server_sent():
    pending = Pending("keys")
    reader = wire.Reader(pending.message)
    binding = wire.read_header(reader, "keys", wire.REQUEST, 0)
    public = ProtocolState("unmask", 0, binding, wire.ProtocolParameters.read(reader), reader.number())
    assert pending.round.run().states[0] == public.encode()


def test_a_new_process_loads_neither_torch_nor_scipy():
    code = "import sys, fedpriv.secagg.protocol; print({'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
