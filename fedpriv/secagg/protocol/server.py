"""The server's side: relays keys and sealed shares, sums the masked vectors and removes the masks."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from annotated_types import Interval

from fedpriv.core.bounds import Count
from fedpriv.core.components import checked
from fedpriv.core.errors import require
from fedpriv.secagg.protocol import crypto, masks, shamir, wire
from fedpriv.secagg.protocol.crypto import COMMITMENT_BYTES, KEY_BYTES
from fedpriv.secagg.protocol.errors import Aborted, Rejected
from fedpriv.secagg.protocol.graph import Graph


@dataclass
class _Member:
    """What the server has from one client, and about it. Dictionaries are keyed by the holder's seat."""

    seal_public: bytes
    mask_public: bytes
    seed_commitment: bytes = b""
    share_commitments: dict[int, tuple[bytes, bytes]] = field(default_factory=dict)
    sealed: dict[int, bytes] = field(default_factory=dict)
    revealed: dict[int, bytes] = field(default_factory=dict)


class Server:
    """One attempt at one sum.

    Until `stage` is None: send `outgoing()`, pass each reply to `receive`, then `advance()`.
    Clients know each other by a random seat, never by id.
    """

    def __init__(
        self,
        cohort: Sequence[int],
        *,
        graph: Graph,
        dimension: int,
        bits: int,
        min_survivors: int,
        context: bytes,
    ) -> None:
        clients = [int(client) for client in cohort]
        require(len(set(clients)) == len(clients) > 0, "The cohort must be one or more distinct clients.")
        require(min(clients) >= 0 and max(clients) < 2**64, "Client ids must be from 0 to 2^64 - 1.")
        require(graph.fits(len(clients)), f"{graph} does not fit a cohort of {len(clients):,}.")
        dimension = checked("dimension", int(dimension), Count)
        bits = checked("secagg.bits", int(bits), Annotated[int, Interval(ge=2, le=64)])
        secrets.SystemRandom().shuffle(clients)
        self._clients = clients
        self._seats = {client: seat for seat, client in enumerate(clients)}
        nonce = os.urandom(wire.NONCE_BYTES)
        self._params = wire.ProtocolParameters(nonce, len(clients), graph, dimension, bits)
        self._binding = self._params.binding(context)
        self._min_survivors = checked("secagg.min_survivors", int(min_survivors), Count)
        self._stage: str | None = wire.STAGES[0]
        self._asked = set(range(len(clients)))
        self._answered: dict[str, set[int]] = {stage: set() for stage in wire.STAGES}
        self._members: dict[int, _Member] = {}
        self._probe = crypto.KeyPair()
        self._fingerprints: set[bytes] = set()
        self._sum = np.zeros(dimension, masks.word(bits))
        self._unmasked = False

    @property
    def stage(self) -> str | None:
        """None once the round has finished or aborted."""
        return self._stage

    @property
    def survivors(self) -> list[int]:
        """The clients whose masked vector arrived, in ascending order."""
        return sorted(self._clients[seat] for seat in self._answered["masked"])

    def outgoing(self) -> dict[int, bytes]:
        """This stage's message for each client that is still in the round."""
        if self._stage is None:
            return {}
        messages = {}
        for client, seat in sorted((self._clients[seat], seat) for seat in self._asked):
            messages[client] = wire.header(self._stage, wire.REQUEST, client, self._binding) + self._ask(seat)
        return messages

    def receive(self, client: int, reply: bytes) -> bool:
        """Take one reply. False means that it was refused and changed nothing."""
        stage, seat = self._stage, self._seats.get(client)
        if stage is None or seat is None or not isinstance(reply, bytes):
            return False
        if seat not in self._asked or seat in self._answered[stage]:
            return False
        take = {
            "keys": self._take_keys,
            "shares": self._take_shares,
            "masked": self._take_vector,
            "unmask": self._take_revealed,
        }[stage]
        reader = wire.Reader(reply)
        try:
            if wire.read_header(reader, stage, wire.REPLY, client) != self._binding:
                return False
            take(seat, reader)
        except Rejected:
            return False
        self._answered[stage].add(seat)
        return True

    def advance(self) -> None:
        """Close the stage: whoever has not answered has dropped. Raises `Aborted` if the round cannot end."""
        stage, self._stage = self._stage, None
        if stage is None:
            raise RuntimeError("The round is over.")
        if stage == "unmask":
            self._unmask()
            return
        self._asked = self._answered[stage]
        self._check_remaining(stage)
        self._stage = wire.STAGES[wire.STAGES.index(stage) + 1]

    def total(self) -> np.ndarray:
        """The survivors' sum modulo 2^bits, as uint64."""
        if self._stage is not None:
            raise RuntimeError(f"The round is still at the {self._stage} stage.")
        if not self._unmasked:
            raise Aborted("The round was aborted, so it has no sum.")
        return self._sum.astype(np.uint64) & np.uint64(2**self._params.bits - 1)

    def _neighbours(self, seat: int, stage: str) -> list[int]:
        """Those that answered `stage`."""
        answered = self._answered[stage]
        return [
            other for other in self._params.graph.neighbours(seat, self._params.cohort) if other in answered
        ]

    def _holders(self, seat: int, stage: str) -> list[int]:
        """The same, with the client itself if it answered too."""
        return sorted(self._neighbours(seat, stage) + ([seat] if seat in self._answered[stage] else []))

    def _wanted(self, seat: int) -> int:
        return wire.SEED if seat in self._answered["masked"] else wire.MASK_KEY

    def _owners(self) -> list[int]:
        """The clients whose secret is needed: survivors, and dropouts that a survivor masked with."""
        return [seat for seat in self._answered["shares"] if self._holders(seat, "masked")]

    def _ask(self, seat: int) -> bytes:
        if self._stage == "keys":
            return self._params.encode() + wire.number(seat)
        if self._stage == "shares":
            members = {other: self._members[other] for other in self._neighbours(seat, "keys")}
            return wire.table({other: m.seal_public + m.mask_public for other, m in members.items()})
        sharers = self._neighbours(seat, "shares")
        if self._stage == "masked":
            return wire.table({other: self._members[other].sealed[seat] for other in sharers})
        wanted = {other: bytes([self._wanted(other)]) for other in sharers}
        return wire.number(len(self._answered["masked"])) + wire.table(wanted)

    def _take_keys(self, seat: int, reader: wire.Reader) -> None:
        publics = reader.take(KEY_BYTES), reader.take(KEY_BYTES)
        reader.end()
        # Agreement fails for a point of small order, and gives one value for every spelling of one key.
        fingerprints = {self._probe.agree(public) for public in publics}
        if len(fingerprints - self._fingerprints) != len(publics):
            raise Rejected("A public key appears twice.")
        self._fingerprints |= fingerprints
        self._members[seat] = _Member(*publics)

    def _take_shares(self, seat: int, reader: wire.Reader) -> None:
        seed_commitment = reader.take(COMMITMENT_BYTES)
        share_commitments = {
            holder: (reader.take(COMMITMENT_BYTES), reader.take(COMMITMENT_BYTES))
            for holder in self._holders(seat, "keys")
        }
        sealed = {other: reader.take(wire.SEALED_BYTES) for other in self._neighbours(seat, "keys")}
        reader.end()
        member = self._members[seat]
        member.seed_commitment, member.share_commitments = seed_commitment, share_commitments
        member.sealed = sealed

    def _take_vector(self, seat: int, reader: wire.Reader) -> None:
        packed = reader.take(masks.packed_size(self._params.dimension, self._params.bits))
        reader.end()
        masks.add_packed(self._sum, packed, self._params.bits)

    def _take_revealed(self, seat: int, reader: wire.Reader) -> None:
        """Keep the shares that match their owner's commitment. A mismatch may be either's fault."""
        shares = {owner: reader.take(shamir.SHARE_BYTES) for owner in self._holders(seat, "shares")}
        reader.end()
        for owner, share in shares.items():
            member = self._members[owner]
            if crypto.commit(share, self._binding) == member.share_commitments[seat][self._wanted(owner)]:
                member.revealed[seat] = share

    def _check_remaining(self, stage: str) -> None:
        remaining, graph, cohort = self._answered[stage], self._params.graph, self._params.cohort
        answered = f"{len(remaining):,} of {cohort:,} clients answered the {stage} stage"
        if len(remaining) < self._min_survivors:
            raise Aborted(f"{answered}, and the round needs {self._min_survivors:,}.")
        if not graph.connects(remaining, cohort):
            raise Aborted(f"{answered}, in disconnected groups whose separate sums would be exposed.")
        owners = self._owners() if stage == "masked" else remaining
        if any(len(self._holders(seat, stage)) < graph.threshold for seat in owners):
            raise Aborted(
                f"{answered}, which leaves a secret below the threshold of {graph.threshold} shares."
            )

    def _unmask(self) -> None:
        for seat in self._owners():
            secret = self._recover(seat)
            if self._wanted(seat) == wire.SEED:
                masks.apply_mask(self._sum, crypto.self_mask_key(secret, self._binding, seat), add=False)
                continue
            masking = crypto.KeyPair(secret)
            for other in self._neighbours(seat, "masked"):
                agreed = masking.agree(self._members[other].mask_public)
                key = crypto.pair_mask_key(agreed, self._binding, seat, other)
                masks.apply_mask(self._sum, key, add=seat < other)
        self._unmasked = True

    def _recover(self, seat: int) -> bytes:
        member, threshold = self._members[seat], self._params.graph.threshold
        if len(member.revealed) < threshold:
            raise Aborted(
                f"{len(member.revealed)} valid shares of a secret are below the threshold of {threshold}."
            )
        holders = self._holders(seat, "keys")
        chosen = sorted(member.revealed)[:threshold]
        secret = shamir.combine({holders.index(holder): member.revealed[holder] for holder in chosen})
        if self._wanted(seat) == wire.SEED:
            genuine = crypto.commit(secret, self._binding) == member.seed_commitment
        else:
            genuine = crypto.KeyPair(secret).public == member.mask_public
        if not genuine:
            raise Aborted("A client dealt shares that do not give the secret that it committed to.")
        return secret
