"""Textbook FedAvg's mean (McMahan et al. 2017): Σ nₖ·Δₖ / Σ nₖ over those who answer. It gives no privacy.

Each client's vector gets one more coordinate, which is the same for all, and is then weighed by its examples.
The server divides by that coordinate's sum, so no single client's count is seen beneath secure aggregation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fedpriv.core.lazy import torch
from fedpriv.core.vectors import Updates
from fedpriv.mechanisms.bounded import Bounded
from fedpriv.mechanisms.clipping import MARGIN, Clipper

if TYPE_CHECKING:
    from torch import Tensor

NO_CAP = 2**31
"""Stands for `weight_cap` where sums are floats, which lose nothing to so small a weight."""
_COUNT_SIZE = 0.5
_UPDATE_SIZE = math.sqrt(1 - _COUNT_SIZE**2) * MARGIN


@dataclass(frozen=True)
class WeightedMean:
    """A `Clipper` around another. Together they still give vectors of norm at most 1."""

    inner: Clipper

    @property
    def norm(self) -> float | None:
        return self.inner.norm

    @property
    def extra(self) -> int:
        return self.inner.extra + 1

    def bound(self, updates: Updates, norm: float | None) -> Bounded:
        bounded = self.inner.bound(updates, norm)
        counts = bounded.extra.new_full((len(bounded.extra), 1), _COUNT_SIZE)
        extra = torch.cat([bounded.extra * _UPDATE_SIZE, counts], dim=1)
        return replace(bounded, scales=bounded.scales * _UPDATE_SIZE, extra=extra)

    def unbound(self, mean: Tensor, norm: float | None, number: int) -> tuple[Tensor, float | None]:
        weight = float(mean[-1]) / _COUNT_SIZE
        scale = 1 / (weight * _UPDATE_SIZE) if weight > 0 else 0.0
        return self.inner.unbound(mean[:-1] * scale, norm, number)
