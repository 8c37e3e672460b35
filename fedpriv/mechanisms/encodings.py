"""How vectors are written for summing: as floats, or as integers modulo 2^bits for secure aggregation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fedpriv.core.lazy import torch
from fedpriv.core.modular import signed

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_SCALE = 2**24  # float32 has no finer steps


class Encoding(Protocol):
    @property
    def bits(self) -> int | None:
        """`None` for floats."""

    @property
    def scale(self) -> float: ...

    def too_coarse(self, dimension: int) -> bool:
        """Whether rounding would drown a unit vector."""

    def write(self, rows: Tensor) -> Tensor:
        """May overwrite `rows`. Never makes a coordinate larger, so the sensitivity stands."""

    def read(self, total: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Floats:
    bits = None
    scale = 1.0

    def too_coarse(self, dimension: int) -> bool:
        return False

    def write(self, rows: Tensor) -> Tensor:
        return rows

    def read(self, total: np.ndarray) -> np.ndarray:
        return total.astype(np.float64)


@dataclass(frozen=True)
class FixedPoint:
    """Multiplies by a power of two and rounds towards zero.

    Stochastic rounding would add √d to the sensitivity. This adds nothing, and its bias is below one step.
    """

    bits: int
    scale: float

    @classmethod
    def fitting(cls, bits: int | None, most_clients: int, largest: float, dimension: int) -> FixedPoint:
        """The finest steps at which `most_clients` coordinates of size `largest` cannot wrap around.

        A wrap before the noise is added would let one user move the sum by the whole modulus.
        """

        def scale(width: int) -> float:
            room = min((2 ** (width - 1) - 1) / most_clients, 2**30) / largest
            return min(2.0 ** math.floor(math.log2(room)), _LARGEST_SCALE)

        # A typical coordinate of a unit vector is 1/√d.
        if bits is None:
            bits = 32 if scale(32) >= 256 * math.sqrt(dimension) else 64
        return cls(bits, scale(bits))

    def too_coarse(self, dimension: int) -> bool:
        return self.scale < 4 * math.sqrt(dimension)

    def write(self, rows: Tensor) -> Tensor:
        return rows.mul_(self.scale).to(torch.int32)

    def read(self, total: np.ndarray) -> np.ndarray:
        return signed(total, self.bits) / self.scale


@dataclass(frozen=True)
class Counts(FixedPoint):
    """Whole numbers that are never negative, and so need no sign bit."""

    scale: float = 1.0

    def read(self, total: np.ndarray) -> np.ndarray:
        return total.astype(np.float64)
