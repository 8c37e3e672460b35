"""How many examples a typical unit holds, from a histogram in which each unit counts once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpriv.core.task import TaskSpec
from fedpriv.core.vectors import Arrays, DenseUpdates, Layout
from fedpriv.data.base import ClientBlock
from fedpriv.federation.query import Computed, Query, ServerState
from fedpriv.mechanisms.trust_models import Streams
from fedpriv.queries.base import QueryContext, QuerySpec

TYPICAL_SIZE = "typical_size"
"""Its key in the server's state."""
_TOPS = np.unique(np.round(2 ** np.arange(0, 16.5, 0.5)))
"""The largest size in each bin. The last bin is open."""
_LAYOUT = Layout(("sizes",), ((len(_TOPS),),))
_THRESHOLD = 4
"""In standard deviations of the noise. A lower count is taken for an empty bin."""


@dataclass(frozen=True)
class Sizes(QuerySpec):
    def layout(self, model: Layout, task: TaskSpec) -> Layout:
        return _LAYOUT

    def build(self, context: QueryContext) -> Query:
        return SizesQuery(context.denominator, context.noise_std)


@dataclass(frozen=True)
class SizesQuery(Query):
    denominator: float
    noise_std: float

    @property
    def description(self) -> str:
        return "a histogram of the numbers of examples"

    def compute(
        self, broadcast: Arrays, block: ClientBlock, client_state: Mapping[int, Arrays], streams: Streams
    ) -> Computed:
        bins = np.searchsorted(_TOPS[:-1], block.sizes)
        vectors = np.eye(len(_TOPS), dtype=np.float32)[bins] * (block.sizes > 0)[:, None]
        return Computed(DenseUpdates(torch.from_numpy(vectors), _LAYOUT))

    def apply(self, state: ServerState, estimate: Tensor, number: int) -> tuple[ServerState, dict[str, Any]]:
        """The median of the units that hold any example, or 1 if no bin stands out."""
        counts = estimate.double().cpu().numpy() * self.denominator
        below = np.cumsum(np.where(counts > _THRESHOLD * self.noise_std, counts, 0))
        size = float(_TOPS[np.searchsorted(below, below[-1] / 2)])
        return {TYPICAL_SIZE: torch.tensor([size])}, {TYPICAL_SIZE: size}
