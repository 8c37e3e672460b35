"""Dropout whose masks are a hash of each example's key, and so the same on every engine and in any block."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedpriv.engines.unfused import FUSED, unfused

_GOLDEN, _FIRST, _SECOND = (n - 2**32 for n in (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35))

# The number of dimensions that a batch has, for those functions that drop whole channels.
_DROPOUTS: dict[Callable[..., Tensor], int | None] = {
    functional.dropout: None,
    functional.dropout1d: 3,
    functional.dropout2d: 4,
    functional.dropout3d: 5,
}


class KeyedDropout(TorchFunctionMode):
    """Takes over torch's dropout functions for one forward pass. `keys` is int32, one for each example."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__()
        self._keys = keys
        self._calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in _DROPOUTS or func in FUSED) and _checkpointing():
            return func(*args, **(kwargs or {}))
        if func in _DROPOUTS:
            return self._dropout(func, *args, **(kwargs or {}))
        if func in FUSED and self._unfuses(func, args, kwargs or {}):
            result = unfused(self, func, types, args, kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **(kwargs or {}))

    def _unfuses(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Whether to unfuse a fused layer: here, only if it has dropout inside."""
        position = FUSED[func]
        p = args[position] if position < len(args) else kwargs.get("dropout_p", 0.0)
        return bool(p > 0)

    def _dropout(
        self, func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return input
        rank, examples = _DROPOUTS[func], len(self._keys)
        shape = input.shape if rank is None else (*input.shape[:2], *(1,) * (rank - 2))
        if not 0 < p < 1 or rank not in (None, input.dim()) or math.prod(shape) % examples:
            return func(input, p, training, inplace)
        self._calls += 1
        counters = torch.arange(math.prod(shape) // examples, dtype=torch.int32, device=input.device)
        bits = _mix(_mix(_mix(self._keys) + self._calls)[:, None] + counters * _GOLDEN)
        kept = (bits >= min(round(p * 2**32), 2**32 - 1) - 2**31).reshape(shape)
        mask = kept.to(input.dtype) / (1 - p)
        return input.mul_(mask) if inplace else input * mask


def _checkpointing() -> bool:
    """A checkpointed part runs again in the backward pass, unseen, and must then do just what it did before."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("checkpointing"):
            return False
    except RuntimeError:
        return True


def _mix(value: Tensor) -> Tensor:
    """MurmurHash3's finaliser on int32, less its last stage, which leaves the high bits as they are."""
    value = (value ^ ((value >> 16) & 0xFFFF)) * _FIRST
    return (value ^ ((value >> 13) & 0x7FFFF)) * _SECOND
