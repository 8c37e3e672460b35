"""The codec slot. A codec acts before the clipper, so nothing that it does can undo the clip."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fedpriv.core.randomness import PublicStream
from fedpriv.core.vectors import Layout, Updates
from fedpriv.mechanisms.noise.distributions import Setting
from fedpriv.mechanisms.noise.spending import State
from fedpriv.mechanisms.placements import Placement
from fedpriv.secagg.base import Summation

Guide = Callable[[], Tensor]
"""Trains on the declared public data from the current model, and returns those updates as [n, d]:
as many from each set, one set after another."""


@dataclass(frozen=True)
class Guidance:
    """What a codec wants of its guide."""

    rows: int
    """The most updates from each set."""
    sets: int
    path: str | None
    """Of the public data, where it is not the run's public split."""


@dataclass(frozen=True)
class Surroundings:
    """The other parts of the run, by name where a codec must refuse some."""

    layout: Layout
    privacy: str
    clip: str
    noise: str
    spending: str
    secagg: str
    server: str
    secret_sample: bool


@dataclass(frozen=True)
class Frame:
    """What both sides know of a round. Bases and masks may come from here, and from nowhere else."""

    layout: Layout
    state: State
    public: PublicStream


@dataclass(frozen=True)
class Codec:
    """`codec=none`, and what the others start from. Keys of their state begin with `codec.`, or with
    `server.` for what clients do not need."""

    @property
    def guidance(self) -> Guidance | None:
        return None

    def check(self, surroundings: Surroundings) -> None:
        """Refuse a combination that is not private or not valid."""

    def coded(self, layout: Layout) -> Layout:
        """The layout of a coded update, the same in every round."""
        return layout

    def placed(self, placement: Placement, setting: Setting) -> Placement:
        """For a codec that also changes how the bounded vector is sent or released."""
        return placement

    def summed(self, summation: Summation, placement: Placement) -> Summation:
        """For a codec whose messages have a form of their own."""
        return summation

    def initial_state(self, layout: Layout) -> State:
        """What clients will be sent."""
        return {}

    def prepare(self, frame: Frame, guide: Guide) -> State:
        """Changes to the state, made by the server before a round."""
        return {}

    def encode(self, updates: Updates, frame: Frame) -> Updates:
        return updates

    def decode(self, estimate: Tensor, frame: Frame) -> tuple[Tensor, State]:
        """The private estimate as an update to the model, and changes to the state."""
        return estimate, {}

    def findings(self, state: State) -> dict[str, float]:
        """What it has worked out from released values, for the round's metrics."""
        return {}
