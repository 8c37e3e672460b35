"""The client's side: one function from a message and a state to a reply and the next state."""

import os
from dataclasses import dataclass, replace

import numpy as np

from fedpriv.core.bounds import Count, FractionOrZero
from fedpriv.core.components import checked
from fedpriv.core.errors import InputError
from fedpriv.secagg.protocol import crypto, masks, shamir, wire
from fedpriv.secagg.protocol.crypto import KEY_BYTES
from fedpriv.secagg.protocol.errors import Rejected
from fedpriv.secagg.protocol.graph import check_tolerances, derive_graph, lowest_threshold
from fedpriv.secagg.protocol.state import ProtocolState

_Reply = tuple[bytes, ProtocolState]
"""The body of a reply, and the next state."""


@dataclass(frozen=True)
class ClientLimits:
    """The least that a client accepts, whatever the server proposes."""

    min_cohort: Count
    min_survivors: Count
    dropout: FractionOrZero
    collusion: FractionOrZero

    def __post_init__(self) -> None:
        checked("secagg.min_cohort", int(self.min_cohort), Count)
        checked("secagg.min_survivors", int(self.min_survivors), Count)
        check_tolerances(self.dropout, self.collusion)


def respond(
    client: int,
    stage: str,
    message: bytes,
    state: bytes | None,
    *,
    policy: ClientLimits,
    context: bytes,
    bits: int,
    vector: np.ndarray | None = None,
) -> tuple[bytes, bytes]:
    """Answer one message with (reply, new state), or raise `Rejected` and leave the old state in force.

    The caller must replace the old state with the new one before it sends the reply. The state is all
    that stops a client from answering a stage twice, and it is secret until "unmask" has been answered.
    `vector` holds integers of any sign, and is read at "masked" only.
    """
    if stage not in wire.STAGES:
        raise Rejected("The stage is not known.")
    if not isinstance(message, bytes) or len(message) > wire.MAX_REQUEST_BYTES:
        raise Rejected("The message is not bytes, or is too long.")
    reader = wire.Reader(message)
    binding = wire.read_header(reader, stage, wire.REQUEST, client)
    old = None if state is None else ProtocolState.decode(state)

    if stage == "keys":
        if old is not None and old.binding == binding:
            raise Rejected("The keys stage of this round has been answered already.")
        params = wire.ProtocolParameters.read(reader)
        current = ProtocolState(stage, int(client), binding, params, seat=reader.number())
    elif old is None or old.client != client or old.answered != wire.STAGES[wire.STAGES.index(stage) - 1]:
        raise Rejected(f"The {stage} stage is out of order, or has been answered already.")
    else:
        current = replace(old, answered=stage)
    if not binding == current.binding == current.params.binding(context):
        raise Rejected("The message belongs to another run or round.")
    if current.params.bits != bits:
        raise Rejected(f"The server sums {current.params.bits}-bit numbers, and this client {bits}-bit ones.")

    if stage == "keys":
        body, new = _advertise(reader, current, policy)
    elif stage == "shares":
        body, new = _share(reader, current)
    elif stage == "masked":
        body, new = _mask(reader, current, vector)
    else:
        body, new = _reveal(reader, current, policy)
    return wire.header(stage, wire.REPLY, client, binding) + body, new.encode()


def _advertise(reader: wire.Reader, state: ProtocolState, policy: ClientLimits) -> _Reply:
    reader.end()
    params = state.params
    usable = params.graph.fits(params.cohort) and params.dimension > 0 and 2 <= params.bits <= 64
    if not usable or state.seat >= params.cohort:
        raise Rejected("The parameters of the round contradict each other.")
    _check_limits(params, policy)
    sealing, masking = crypto.KeyPair(), crypto.KeyPair()
    return sealing.public + masking.public, replace(state, own=sealing.secret + masking.secret)


def _check_limits(params: wire.ProtocolParameters, policy: ClientLimits) -> None:
    cohort, graph = params.cohort, params.graph
    fewest = max(policy.min_cohort, policy.min_survivors)
    if cohort < fewest:
        raise Rejected(f"A cohort of {cohort} is below this client's minimum of {fewest}.")
    try:
        least = derive_graph(cohort, policy.dropout, policy.collusion)
    except InputError as error:
        raise Rejected(str(error)) from None
    if graph.degree < least.degree:
        raise Rejected(f"A degree of {graph.degree} is below this client's minimum of {least.degree}.")
    # More neighbours bring more colluders within reach, so a higher degree may need a higher threshold.
    threshold = max(least.threshold, lowest_threshold(cohort, graph.degree, policy.collusion))
    if graph.threshold < threshold:
        raise Rejected(f"A threshold of {graph.threshold} is below this client's minimum of {threshold}.")


def _share(reader: wire.Reader, state: ProtocolState) -> _Reply:
    seat, binding, graph = state.seat, state.binding, state.params.graph
    table = reader.table(2 * KEY_BYTES, graph.neighbours(seat, state.params.cohort))
    reader.end()
    _check_holders(len(table), state)
    sealing, masking = (crypto.KeyPair(secret) for secret in _halves(state.own))
    publics = {other: _halves(keys) for other, keys in table.items()}
    distinct = {sealing.public, masking.public}.union(*publics.values())
    if len(distinct) != 2 * (len(publics) + 1):
        raise Rejected("A public key appears twice.")

    seed = os.urandom(shamir.SECRET_BYTES)
    holders = sorted([seat, *publics])
    seed_shares, key_shares = (
        dict(zip(holders, shamir.split(secret, graph.threshold, len(holders)), strict=True))
        for secret in (seed, masking.secret)
    )
    reply = [crypto.commit(seed, binding)]
    for holder in holders:
        reply += [crypto.commit(seed_shares[holder], binding), crypto.commit(key_shares[holder], binding)]
    held = {}
    for other, (seal_public, mask_public) in publics.items():
        channel = sealing.agree(seal_public)
        outward = crypto.seal_key(channel, binding, seat, other)
        reply.append(crypto.seal(outward, binding, seed_shares[other] + key_shares[other]))
        inward = crypto.seal_key(channel, binding, other, seat)
        held[other] = inward + crypto.pair_mask_key(masking.agree(mask_public), binding, seat, other)
    own = crypto.self_mask_key(seed, binding, seat) + seed_shares[seat]
    return b"".join(reply), replace(state, own=own, held=held)


def _mask(reader: wire.Reader, state: ProtocolState, vector: np.ndarray | None) -> _Reply:
    sealed = reader.table(wire.SEALED_BYTES, state.held)
    reader.end()
    _check_holders(len(sealed), state)
    params = state.params
    if vector is None or vector.dtype.kind not in "iu" or vector.shape != (params.dimension,):
        raise Rejected(f"The round sums vectors of {params.dimension:,} integers, and this client has none.")

    masked = vector.astype(masks.word(params.bits))
    masks.apply_mask(masked, state.own[:KEY_BYTES], add=True)
    held = {}
    for other, box in sealed.items():
        inward, pair_key = _halves(state.held[other])
        held[other] = crypto.unseal(inward, state.binding, box)
        masks.apply_mask(masked, pair_key, add=state.seat < other)
    return masks.pack(masked, params.bits), replace(state, own=state.own[KEY_BYTES:], held=held)


def _reveal(reader: wire.Reader, state: ProtocolState, policy: ClientLimits) -> _Reply:
    """One share for each neighbour: the format cannot ask for both. Of its own secrets, only the seed's."""
    survivors = reader.number()
    wanted = {other: flag[0] for other, flag in reader.table(1, state.held).items()}
    reader.end()
    if wanted.keys() != state.held.keys() or not set(wanted.values()) <= {wire.SEED, wire.MASK_KEY}:
        raise Rejected("The request must name exactly one secret of each neighbour.")
    if survivors < policy.min_survivors:
        raise Rejected(f"{survivors} survivors are below this client's minimum of {policy.min_survivors}.")
    alive = sum(secret == wire.SEED for secret in wanted.values())
    if not alive < survivors <= state.params.cohort - (state.params.graph.degree - alive):
        raise Rejected("The count of survivors contradicts the list of surviving neighbours.")
    _check_holders(alive, state)
    shares = {other: _halves(state.held[other])[secret] for other, secret in wanted.items()}
    shares[state.seat] = state.own
    return b"".join(shares[owner] for owner in sorted(shares)), replace(state, own=b"", held={})


def _check_holders(neighbours: int, state: ProtocolState) -> None:
    threshold = state.params.graph.threshold
    if neighbours + 1 < threshold:
        raise Rejected(f"{neighbours} neighbours remain, too few for a threshold of {threshold}.")


def _halves(data: bytes) -> tuple[bytes, bytes]:
    return data[: len(data) // 2], data[len(data) // 2 :]
