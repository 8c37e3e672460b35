"""The message format.

A header holds the format version, the stage, the direction, the client's id and the round's binding.
The body is fixed-width fields, little-endian. A table is a count, then (seat, value) in ascending order.

    stage   to the client                             to the server
    keys    the parameters, its seat                   public seal key, public mask key
    shares  table of neighbours' public keys          commitment to the seed; for each holder, commitments
                                                      to its two shares; for each neighbour, the two sealed
    masked  table of shares sealed for it             the packed, masked vector
    unmask  survivor count, table of SEED or MASK_KEY for each holder in the table and itself, one share

Every size follows from the parameters, and nothing is allocated on the word of a length field.
"""

import hashlib
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedpriv.secagg.protocol import crypto, shamir
from fedpriv.secagg.protocol.errors import Rejected
from fedpriv.secagg.protocol.graph import MAX_DEGREE, Graph

VERSION = 1
STAGES = ("keys", "shares", "masked", "unmask")
REQUEST, REPLY = 0, 1
SEED, MASK_KEY = 0, 1
"""A client's two secrets, in the order that their shares and commitments travel."""

NONCE_BYTES = 16
SEALED_BYTES = 2 * shamir.SHARE_BYTES + crypto.SEAL_OVERHEAD
_HEADER = struct.Struct("<BBBQ32s")
_PARAMETERS = struct.Struct(f"<{NONCE_BYTES}sIIIQB")
_NUMBER_BYTES = 4
HEADER_BYTES = _HEADER.size
MAX_REQUEST_BYTES = HEADER_BYTES + _NUMBER_BYTES + MAX_DEGREE * (_NUMBER_BYTES + SEALED_BYTES)


class Reader:
    """Takes fields off the front of some bytes, and raises `Rejected` where they do not fit."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def take(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._data):
            raise Rejected("The message is cut short.")
        return bytes(self._data[start : self._offset])

    def number(self) -> int:
        return int.from_bytes(self.take(_NUMBER_BYTES), "little")

    def table(self, size: int, seats: Collection[int]) -> dict[int, bytes]:
        """Values of `size` bytes for some of `seats`."""
        count = self.number()
        if count > len(seats):
            raise Rejected("The message lists too many neighbours.")
        rows = [(self.number(), self.take(size)) for _ in range(count)]
        listed = [seat for seat, _ in rows]
        if listed != sorted(set(listed).intersection(seats)):
            raise Rejected("The message lists a stranger, or a neighbour twice or out of order.")
        return dict(rows)

    def end(self) -> None:
        if self._offset != len(self._data):
            raise Rejected("The message is too long.")


@dataclass(frozen=True)
class ProtocolParameters:
    """What the server proposes for a round. Clients that were told different ones share no key."""

    nonce: bytes
    """Tells two attempts at one round apart."""
    cohort: int
    graph: Graph
    dimension: int
    bits: int

    @classmethod
    def read(cls, reader: Reader) -> "ProtocolParameters":
        nonce, cohort, degree, threshold, dimension, bits = _PARAMETERS.unpack(reader.take(_PARAMETERS.size))
        return cls(nonce, cohort, Graph(degree, threshold), dimension, bits)

    def encode(self) -> bytes:
        graph = self.graph
        return _PARAMETERS.pack(
            self.nonce, self.cohort, graph.degree, graph.threshold, self.dimension, self.bits
        )

    def binding(self, context: bytes) -> bytes:
        return hashlib.sha256(b"fedpriv secagg" + bytes([VERSION]) + self.encode() + context).digest()


def number(value: int) -> bytes:
    return value.to_bytes(_NUMBER_BYTES, "little")


def table(values: Mapping[int, bytes]) -> bytes:
    return number(len(values)) + b"".join(number(seat) + values[seat] for seat in sorted(values))


def header(stage: str, direction: int, client: int, binding: bytes) -> bytes:
    return _HEADER.pack(VERSION, STAGES.index(stage), direction, client, binding)


def read_header(reader: Reader, stage: str, direction: int, client: int) -> bytes:
    """Check that this is the expected kind of message, and return the binding that it claims."""
    version, index, sent, addressee, binding = _HEADER.unpack(reader.take(HEADER_BYTES))
    if version != VERSION:
        raise Rejected(
            f"The message has format {version}, not {VERSION}: run one fedpriv version throughout."
        )
    if (index, sent) != (STAGES.index(stage), direction):
        raise Rejected(f"The message does not belong to the {stage} stage.")
    if addressee != client:
        raise Rejected("The message belongs to another client.")
    return binding
