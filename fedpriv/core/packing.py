"""A model's several inputs as one array with a row for each example, which is all that the engines handle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedpriv.core.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

InputType = Literal["float32", "int64", "bool"]


@dataclass(frozen=True)
class Packing:
    """A single input is left as it is. Several are flattened and joined, in a type that holds them all exactly."""

    types: tuple[InputType, ...]
    """What the model is given."""
    shapes: tuple[tuple[int, ...], ...]
    """Of one example. Where they vary, only their lengths count."""
    varying: bool = False
    """Whether each batch has shapes of its own. Every row then begins with them."""

    def pack(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        if len(inputs) == 1:
            return inputs[0].astype(self.types[0], copy=False)
        count = len(inputs[0])
        columns = [each.reshape(count, math.prod(each.shape[1:])) for each in inputs]
        if self.varying:
            sizes = [size for each in inputs for size in each.shape[1:]]
            columns.insert(0, np.tile(np.array(sizes, np.int64), (count, 1)))
        return np.concatenate(columns, axis=1, dtype=self.dtype, casting="unsafe")

    def unpack(self, x: Tensor) -> list[Tensor]:
        if len(self.types) == 1:
            return [x]
        shapes = self.shapes
        if self.varying:
            header = sum(map(len, shapes))
            sizes, x = iter(x[0, :header].long().tolist()), x[:, header:]
            shapes = tuple(tuple(next(sizes) for _ in shape) for shape in shapes)
        pieces = x.split([math.prod(shape) for shape in shapes], dim=1)
        return [
            piece.reshape(len(x), *shape).to(getattr(torch, kind)).contiguous()
            for piece, shape, kind in zip(pieces, shapes, self.types, strict=True)
        ]

    @property
    def dtype(self) -> np.dtype:
        if len(self.types) == 1:
            return np.dtype(self.types[0])
        if "float32" not in self.types:
            return np.dtype(np.int64)
        return np.dtype(np.float64 if "int64" in self.types else np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one packed example. Empty where it varies, since the longest would reveal someone's length."""
        if self.varying:
            return ()
        return self.shapes[0] if len(self.shapes) == 1 else (sum(map(math.prod, self.shapes)),)
