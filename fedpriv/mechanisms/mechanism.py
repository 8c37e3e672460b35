"""The mechanism: fixed slots in a fixed order, with a client half and a server half."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpriv.accounting.events import Event
from fedpriv.core.modular import reduced, signed
from fedpriv.core.vectors import Layout, Updates
from fedpriv.mechanisms.clippers import NORM_RANGE, Clipper
from fedpriv.mechanisms.codecs import Codec
from fedpriv.mechanisms.placements import Placement, Sent, Streams

State = Mapping[str, np.ndarray]
"""Carried from round to round, stored in the checkpoint, and sent to clients: it holds nothing secret."""


@dataclass(frozen=True)
class Release:
    estimate: Tensor
    """The private mean update."""
    state: State
    event: Event | None
    """The noise that the server drew."""


@dataclass(frozen=True)
class Mechanism:
    layout: Layout
    codec: Codec
    clipper: Clipper
    placement: Placement
    expected_cohort: int

    def initial_state(self) -> State:
        return _state(self.clipper.norm)

    def clip_norm(self, state: State) -> float | None:
        """Kept in range, since on a device `state` comes from the server."""
        if self.clipper.norm is None:
            return None
        norm = float(state["clip_norm"])
        return min(norm, NORM_RANGE[1]) if norm > NORM_RANGE[0] else NORM_RANGE[0]

    def send(
        self, updates: Updates, clients: np.ndarray, state: State, streams: Streams, summed: bool
    ) -> Iterator[Sent]:
        """The client half: updates → the bounded vectors that leave the clients, or just their sums."""
        coded = self.codec.encode(updates, self.layout, streams.public)
        return self.placement.send(self.clipper.bound(coded, self.clip_norm(state)), clients, streams, summed)

    def admit(self, total: np.ndarray, count: int) -> np.ndarray | None:
        """The sum that `count` clients sent in the clear, shrunk to what honest clients could have sent.
        `None` if it is malformed."""
        bits = self.placement.bits
        if total.shape != (self.placement.length,) or total.dtype.kind != ("f" if bits is None else "u"):
            return None
        values = (total if bits is None else signed(total, bits)).astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            norm = math.sqrt(np.einsum("i,i", values, values))
        limit = math.inf if self.clipper.norm is None else count * self.placement.sent_norm
        if not norm < torch.finfo(torch.float32).max:
            return None
        if norm <= limit:
            return total
        values *= limit / norm
        return values if bits is None else reduced(values.astype(np.int64), bits)

    def release(self, total: np.ndarray, state: State, number: int, streams: Streams) -> Release:
        """The server half. It divides by the public cohort size, never by the number who answered."""
        noisy, event = self.placement.release(total, streams)
        mean = torch.from_numpy(noisy / self.expected_cohort).float()
        coded, norm = self.clipper.unbound(mean, self.clip_norm(state), number)
        return Release(self.codec.decode(coded, self.layout, streams.public), _state(norm), event)


def _state(clip_norm: float | None) -> State:
    return {} if clip_norm is None else {"clip_norm": np.array(clip_norm)}
