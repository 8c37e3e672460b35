"""Brings rows of the clients' arrays to the device that trains."""

import numpy as np
import torch
from torch import Tensor


class Feed:
    """Gathers rows of one array. On a GPU the array is moved once, and moved again only when it is another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._source: np.ndarray | None = None
        self._moved: Tensor | None = None

    def take(self, array: np.ndarray, rows: np.ndarray) -> Tensor:
        """A new tensor of shape [*rows.shape, ...]. `array` may be read-only, and is never written."""
        if self._device.type != "cpu" and not same_memory(array, self._source):
            self._source, self._moved = array, None
            if self._device.type != "cuda" or array.nbytes < torch.cuda.mem_get_info(self._device)[0] // 2:
                self._moved = torch.tensor(np.ascontiguousarray(array), device=self._device)
        if self._moved is not None:
            return self._moved[to_device(rows, self._device)]
        # `take` is the quicker, but copies the whole of an array that is not contiguous.
        return to_device(array.take(rows, axis=0) if array.flags.c_contiguous else array[rows], self._device)


def same_memory(array: np.ndarray, held: np.ndarray | None) -> bool:
    """Also true of two views of one buffer, such as Ray's object store hands out."""
    return held is not None and (array is held or array.__array_interface__ == held.__array_interface__)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
