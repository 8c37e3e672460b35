"""What a client keeps between stages, and its encoding as bytes."""

import hashlib
from dataclasses import dataclass, field

from fedpriv.secagg.protocol import wire
from fedpriv.secagg.protocol.errors import Rejected

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class ProtocolState:
    """Only what later stages need, so each secret is gone once it has been used.

    after   own                            held, for each neighbour
    keys    seal secret, mask secret
    shares  self-mask key, own seed share  key that opens its shares, pair-mask key
    masked  own seed share                 its seed share, its mask-key share
    unmask
    """

    answered: str
    """The last stage that the client replied to."""
    client: int
    binding: bytes
    params: wire.ProtocolParameters
    seat: int
    own: bytes = field(default=b"", repr=False)
    held: dict[int, bytes] = field(default_factory=dict, repr=False)

    def encode(self) -> bytes:
        body = b"".join(
            [
                bytes([wire.VERSION, wire.STAGES.index(self.answered)]),
                self.client.to_bytes(8, "little"),
                self.binding,
                self.params.encode(),
                wire.number(self.seat),
                wire.number(len(self.own)),
                self.own,
                wire.number(max(map(len, self.held.values()), default=0)),
                wire.table(self.held),
            ]
        )
        return hashlib.sha256(body).digest() + body

    @classmethod
    def decode(cls, data: bytes) -> "ProtocolState":
        """The digest catches a damaged state, whose masks would not cancel and would spoil the sum."""
        digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if hashlib.sha256(body).digest() != digest or body[:1] != bytes([wire.VERSION]):
            raise Rejected("The client's saved state is damaged, or from another version.")
        reader = wire.Reader(body[1:])
        answered = wire.STAGES[reader.take(1)[0]]
        client = int.from_bytes(reader.take(8), "little")
        binding = reader.take(_DIGEST_BYTES)
        params = wire.ProtocolParameters.read(reader)
        seat = reader.number()
        own = reader.take(reader.number())
        held = reader.table(reader.number(), params.graph.neighbours(seat, params.cohort))
        return cls(answered, client, binding, params, seat, own, held)
