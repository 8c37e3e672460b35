"""One step of private statistics on raw records. `fedpriv.data.statistics` holds the method."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from annotated_types import Interval

from fedpriv.core.lazy import torch
from fedpriv.core.task import TaskSpec
from fedpriv.core.vectors import Arrays, Layout
from fedpriv.data.base import ClientBlock
from fedpriv.data.statistics.answers import Answers
from fedpriv.data.statistics.questions import LAST_STEP, Part, questions
from fedpriv.data.statistics.release import release
from fedpriv.federation.query import Computed, Query, ServerState
from fedpriv.mechanisms.trust_models import Streams
from fedpriv.queries.base import QueryContext, QuerySpec

if TYPE_CHECKING:
    from scipy import sparse
    from torch import Tensor

_BLOCK_VALUES = 1 << 22
"""Of a block's vectors, where a mechanism needs them dense."""


@dataclass(frozen=True)
class Statistics(QuerySpec):
    """Histograms of a unit's own records, as a vector of norm at most 1. Its slots are public before it is asked."""

    step: Annotated[int, Interval(ge=0, le=LAST_STEP)]
    """An index in `STEPS`."""
    shape: dict[str, Any]
    released: dict[str, Any] = field(default_factory=dict)
    """The metric `released` of the step before."""
    describe: bool = False
    """Whether to ask what `findings` needs, too."""
    reads_records = True

    @property
    def parts(self) -> list[Part]:
        return questions(self.shape, self.released, self.step, self.describe)

    def layout(self, model: Layout | None = None, task: TaskSpec | None = None) -> Layout:
        return Layout(("histograms",), ((sum(part.size for part in self.parts),),))

    def build(self, context: QueryContext) -> Query:
        return StatisticsQuery(self, context.denominator, context.noise_std)


class StatisticsQuery(Query):
    def __init__(self, spec: Statistics, denominator: float, noise_std: float) -> None:
        self._spec, self._parts = spec, spec.parts
        self._denominator, self._noise_std = denominator, noise_std
        self._read: tuple[Any, Answers | None] = None, None
        """The latest records and their answers. Threads share it, so it is replaced whole."""

    @property
    def description(self) -> str:
        return "histograms of the raw records"

    def blocks(self, sizes: np.ndarray) -> list[np.ndarray]:
        most = min(max(_BLOCK_VALUES // sum(part.size for part in self._parts), 1), 1024)
        return np.array_split(np.arange(len(sizes)), max(-(-len(sizes) // most), 1))

    def compute(
        self, broadcast: Arrays, block: ClientBlock, client_state: Mapping[int, Arrays], streams: Streams
    ) -> Computed:
        if not len(block.rows):
            from scipy import sparse

            width = sum(part.size for part in self._parts)
            return Computed(SparseUpdates(sparse.csr_array((len(block.sizes), width))))
        records: Any = block.x
        read, answers = self._read
        if read is not records:
            answers = None
            with contextlib.suppress(Exception):
                answers = self._answers_of(records)
            self._read = records, answers
        if answers is not None:
            return Computed(SparseUpdates(answers.vectors(block.sizes, block.rows)))
        # Some cell cannot be read as the server asks. That must fail no unit but the one that holds it.
        held, rows = np.unique(block.rows, return_inverse=True)
        own = self._answers_of(records.where(np.isin(np.arange(len(records)), held)))
        return Computed(SparseUpdates(own.vectors(block.sizes, rows)))

    def _answers_of(self, records: Any) -> Answers:
        return Answers(self._spec.shape, self._spec.released, self._parts, records)

    def apply(self, state: ServerState, estimate: Tensor, number: int) -> tuple[ServerState, dict[str, Any]]:
        sums = estimate.cpu().double().numpy() * self._denominator
        return {}, {
            "released": release(self._spec.shape, self._spec.released, self._parts, sums, self._noise_std)
        }


class SparseUpdates:
    """`Updates` of one tensor, held as a sparse matrix: a unit fills few of the slots."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._matrix = matrix.astype(np.float32)

    def squared_norms(self) -> Tensor:
        return torch.from_numpy(self._matrix.astype(np.float64).power(2).sum(axis=1))[:, None]

    def weighted_sum(self, scales: Tensor) -> Tensor:
        return torch.from_numpy(self._matrix.T @ scales[:, 0].cpu().double().numpy()).float()

    def rows(self, scales: Tensor, clients: slice) -> Tensor:
        return torch.from_numpy(self._matrix[clients].toarray()).mul_(scales[clients].cpu())
