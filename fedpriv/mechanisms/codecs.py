"""Codecs change the space in which updates are clipped, noised and sent. They act before the clipper, so
they cannot undo it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fedpriv.core.randomness import PublicStream
from fedpriv.core.vectors import Layout, Updates


class Codec(Protocol):
    def coded(self, layout: Layout) -> Layout:
        """The layout of a coded update."""

    def encode(self, updates: Updates, layout: Layout, public: PublicStream) -> Updates: ...

    def decode(self, estimate: Tensor, layout: Layout, public: PublicStream) -> Tensor: ...


@dataclass(frozen=True)
class Identity:
    def coded(self, layout: Layout) -> Layout:
        return layout

    def encode(self, updates: Updates, layout: Layout, public: PublicStream) -> Updates:
        return updates

    def decode(self, estimate: Tensor, layout: Layout, public: PublicStream) -> Tensor:
        return estimate
