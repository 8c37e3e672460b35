"""Reads a batch from the caller's data sets each time it is used: afresh, and padded or collated by itself."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from fedpriv.core.errors import InputError
from fedpriv.core.packing import Packing
from fedpriv.core.task import NO_TARGET
from fedpriv.data.base import ArrayClients
from fedpriv.data.lazy import LazyRows
from fedpriv.data.sources.example_form import ExampleForm
from fedpriv.data.sources.example_sets import ExampleSet, copied


class Draws:
    """Seeds the global generators of torch, NumPy and Python, which transforms draw from, and puts them back."""

    def __enter__(self) -> Self:
        self._states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        return self

    def __exit__(self, *error: object) -> None:
        torch.set_rng_state(self._states[0])
        np.random.set_state(self._states[1])
        random.setstate(self._states[2])

    def restart(self, seed: int = 0) -> None:
        seed %= 2**32
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed ^ 0x9E3779B9)  # with one seed, both would draw the same bits
        random.seed(seed)

    def used(self) -> bool:
        """Whether anything was drawn since `restart()`."""
        found = self._next()
        if not hasattr(self, "_first"):
            self.restart()
            self._first = self._next()
        return found != self._first

    def _next(self) -> tuple[float, ...]:
        return float(torch.rand((), dtype=torch.float64)), np.random.random(), random.random()


@dataclass(frozen=True, eq=False)
class SetReader:
    """A `Reader` of several data sets, whose examples are numbered in order."""

    sets: Sequence[ExampleSet]
    forms: Sequence[ExampleForm | None]
    offsets: np.ndarray
    digests: np.ndarray
    """Of each example's content."""
    packing: Packing
    padding: float
    reconstruct: bool
    random: bool

    def read(self, rows: np.ndarray, seeds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        owners = np.searchsorted(self.offsets, rows, side="right") - 1
        seeds = self.digests[rows] if seeds is None else seeds
        wanted = list(
            zip(owners.tolist(), (rows - self.offsets[owners]).tolist(), seeds.tolist(), strict=True)
        )
        first, items = self.sets[owners[0]], dict[tuple[int, int, int], Any]()
        with Draws() as draws:
            for owner, index, seed in dict.fromkeys(wanted):  # a padded minibatch repeats some
                if self.random or not items:
                    draws.restart(seed)
                items[owner, index, seed] = copied(fetched(self.sets[owner], index))
            if first.collate:
                inputs, y = self._arrays(owners[0], collated(first, [items[key] for key in wanted]))
                return self.packing.pack(inputs), y
        examples = [self._arrays(key[0], items[key]) for key in wanted]
        form = self.forms[owners[0]]
        assert form is not None
        # A batch of fixed shape may hold several protected units, so none is padded to another's length.
        stack = padded if self.packing.varying else lambda arrays, value: np.stack(arrays)
        inputs = [
            stack([example[0][at] for example in examples], self.padding if is_padded(form, at) else 0)
            for at in range(form.count)
        ]
        return self.packing.pack(inputs), stack([example[1] for example in examples], NO_TARGET)

    def _arrays(self, owner: int, item: Any) -> tuple[list[np.ndarray], np.ndarray]:
        form = self.forms[owner]
        assert form is not None
        return form.arrays(item, self.sets[owner].name, reconstruct=self.reconstruct)


@dataclass(frozen=True)
class LazyClients(ArrayClients):
    """Clients whose `x` is `LazyRows` of a `SetReader`."""

    def fingerprint(self) -> str:
        x: Any = self.x
        assert isinstance(x, LazyRows) and isinstance(x.reader, SetReader)
        parts = (x.reader.digests[x.rows], self.order, self.offsets)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def is_padded(form: ExampleForm, at: int) -> bool:
    """Whether this input takes the padding value. Masks, token types and any other later input take 0."""
    return form.names[at] == "input_ids" if "input_ids" in form.names else at == 0


def padded(arrays: Sequence[np.ndarray], value: float) -> np.ndarray:
    """Stacked, each filled out at its ends to the largest of them."""
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1:
        return np.stack(arrays)
    batch = np.full((len(arrays), *map(max, zip(*shapes, strict=True))), value, np.result_type(*arrays))
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch


def fetched(each: ExampleSet, index: int) -> Any:
    try:
        return each.examples[index]
    except Exception as error:
        raise InputError(
            f"Example {index} of {each.name} cannot be read ({error}): mend the data set."
        ) from error


def collated(each: ExampleSet, items: list[Any]) -> Any:
    assert each.collate is not None
    try:
        return each.collate(items)
    except Exception as error:
        raise InputError(
            f"The collate_fn fails on {len(items)} of the examples of {each.name} ({error}): make it take a list "
            "of one or more examples."
        ) from error
