"""Examples that are read when they are used, standing in for the arrays `x` and `y`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

NOMINAL_SHAPE = (256,)
"""What an example of varying shape counts as when batches are sized, so that nobody's length decides that."""


class RowReader(Protocol):
    @property
    def random(self) -> bool:
        """Whether an example differs from one reading to the next."""

    def read(self, rows: np.ndarray, seeds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """One batch (x, y). Each example's random draws follow from its seed, or else from its content."""


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Indexing by several rows reads nothing, and `numpy.asarray` reads them as one batch."""

    reader: RowReader
    rows: np.ndarray
    dtype: np.dtype
    example_shape: tuple[int, ...] | None
    """`None` where each batch is padded or collated to a shape of its own."""
    labels: bool = False
    """Whether it stands for `y`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *(NOMINAL_SHAPE if self.example_shape is None else self.example_shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return np.asarray(self[[index]])[0]
        return replace(self, rows=self.rows[index])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not len(self):
            return np.empty(self.shape, dtype or self.dtype)
        return np.asarray(_like(self.reader.read(self.rows, None)[self.labels], self), dtype)

    def astype(self, dtype: Any, copy: bool = False) -> "LazyRows":
        return replace(self, dtype=np.dtype(dtype))

    def reshape(self, *shape: int) -> np.ndarray:
        return np.asarray(self).reshape(*shape)


def read_batch(x: Any, y: Any, rows: Any, seeds: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """`x[rows], y[rows]`. A lazy example's input and label come from one reading, since a transform may move both."""
    if not isinstance(x, LazyRows):
        return x[rows], y[rows]
    chosen = x.rows[rows]
    if not chosen.size:
        return np.empty((*chosen.shape, *x.shape[1:]), x.dtype), np.empty(
            (*chosen.shape, *y.shape[1:]), y.dtype
        )
    inputs, labels = x.reader.read(chosen.ravel(), None if seeds is None else seeds.ravel())
    inputs, labels = _like(inputs, x), _like(labels, y)
    return inputs.reshape(*chosen.shape, *inputs.shape[1:]), labels.reshape(*chosen.shape, *labels.shape[1:])


def varies(array: Any) -> bool:
    """Whether its batches differ in shape."""
    return isinstance(array, LazyRows) and array.example_shape is None


def is_random(x: Any) -> bool:
    return isinstance(x, LazyRows) and x.reader.random


def _like(batch: np.ndarray, array: Any) -> np.ndarray:
    batch = batch.astype(array.dtype, copy=False)
    return batch if varies(array) else batch.reshape(len(batch), *array.shape[1:])
