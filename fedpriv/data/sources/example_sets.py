"""One client's data from Python, in any of its forms, as examples that can be read by number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from fedpriv.core.errors import InputError, require
from fedpriv.data.files import check_size
from fedpriv.data.identity import combined
from fedpriv.data.sources.example_form import FORMS, Collate, described


@dataclass(frozen=True)
class Columns:
    """A tuple or mapping of arrays or lists with a row for each example. One of them may be such a tuple too."""

    columns: Any

    def __len__(self) -> int:
        return len(self.leaves[0])

    def __getitem__(self, index: int) -> Any:
        return _mapped(self.columns, lambda column: column[index])

    @property
    def leaves(self) -> list[Any]:
        found: list[Any] = []
        _mapped(self.columns, found.append)
        return found

    @property
    def nbytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in self.leaves)

    @property
    def on_disk(self) -> bool:
        return any(isinstance(each, np.memmap) for each in self.leaves)

    @property
    def ragged(self) -> bool:
        lists = [each for each in self.leaves if isinstance(each, list | tuple)]
        return any(len({_length(row) for row in each}) > 1 for each in lists)


@dataclass(frozen=True)
class ExampleSet:
    name: str
    examples: Any
    """It has a length, and gives an example for each number below that."""
    source: Any
    """As it was given, or a DataLoader's data set."""
    collate: Collate | None = None

    @classmethod
    def of(cls, data: Any, name: str, collate: Collate | None, *, read_once: bool = False) -> "ExampleSet":
        if isinstance(data, DataLoader):
            stock = data.collate_fn is torch_data.default_collate or data.batch_sampler is None
            collate, data = collate or (None if stock else data.collate_fn), _loaded(data, name)
        base, rows = unwrapped(data)
        if rows is not None and hasattr(base, "__len__"):
            require(
                bool(((-len(base) <= rows) & (rows < len(base))).all()),
                f"{name} is a Subset with an index outside its {len(base):,} rows: correct its indices.",
            )
        if type(base) is TensorDataset:
            tensors = base.tensors if rows is None else [each[torch.tensor(rows)] for each in base.tensors]
            return cls(name, Columns(tuple(tensors)), data, collate)
        if are_columns(data):
            return cls(name, as_columns(data, name), data, collate)
        indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "dtype")
        streamed = isinstance(data, IterableDataset)
        require(streamed or (indexed and not isinstance(data, str)), f"{name} is {described(data)}: {FORMS}.")
        if streamed or read_once:
            return cls(
                name, _copies(data if streamed else (data[at] for at in range(len(data)))), data, collate
            )
        return cls(name, data, data, collate)

    def __len__(self) -> int:
        return len(self.examples)

    def origins(self) -> np.ndarray:
        """For each example, a number that is the same where it is the same row of the same object."""
        return _origins(self.source, len(self))


def are_columns(data: Any) -> bool:
    """A tuple of two is inputs and labels. So is a list of two arrays; any other list holds examples."""
    if isinstance(data, Mapping):
        return len(data) > 0 and all(isinstance(key, str) for key in data)
    if not isinstance(data, tuple | list):
        return False
    arrays = len(data) > 0 and all(hasattr(each, "shape") for each in data)
    return (arrays or len(data) == 2) if isinstance(data, tuple) else (arrays and len(data) == 2)


def as_columns(data: Any, name: str) -> Columns:
    data = data if isinstance(data, Mapping) else tuple(data)
    found = Columns(_mapped(data, lambda each: each.to_numpy() if hasattr(each, "to_numpy") else each))
    sizes = [_length(each) for each in found.leaves]
    if None in sizes or len(set(sizes)) > 1:
        shapes = [
            list(getattr(each, "shape", [size])) for each, size in zip(found.leaves, sizes, strict=True)
        ]
        raise InputError(
            f"{name} has inputs of shape {', '.join(map(str, shapes[:-1]))} and labels of shape {shapes[-1]}: give "
            "each a row for every example."
        )
    return found


def unwrapped(data: Any) -> tuple[Any, np.ndarray | None]:
    """The data set beneath any Subsets, and which of its rows they hold. A subclass may change its rows."""
    rows = None
    while type(data) is Subset:
        indices = np.asarray(data.indices)
        require(
            indices.ndim == 1 and (indices.dtype.kind in "iu" or not len(indices)),
            "A Subset's indices must be row numbers, not a mask: use numpy.flatnonzero.",
        )
        rows, data = (indices if rows is None else indices[rows]).astype(np.int64), data.dataset
    return data, rows


def copied(item: Any) -> Any:
    """A data set may hand out the same buffer again."""
    if isinstance(item, Mapping):
        return {key: copied(value) for key, value in item.items()}
    if type(item) in (tuple, list):
        return type(item)(map(copied, item))
    if isinstance(item, torch.Tensor):
        return item.detach().clone()
    return item.copy() if isinstance(item, np.ndarray) else item


def _copies(items: Any) -> list[Any]:
    found, size = [], 0
    for item in items:
        found.append(copied(item))
        parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, Sequence) else [item]
        size += sum(getattr(part, "nbytes", 8 * (_length(part) or 1)) for part in parts)
        check_size(size)
    return found


def _loaded(loader: DataLoader[Any], name: str) -> Any:
    """The examples that an epoch of the loader goes through."""
    data, batches = loader.dataset, loader.batch_sampler
    if isinstance(data, IterableDataset):
        return data
    stock = batches is None or type(batches) is torch_data.BatchSampler
    sampler: Any = getattr(batches, "sampler", loader.sampler) if stock else batches
    if type(sampler) is torch_data.SubsetRandomSampler or isinstance(sampler, list | range):
        return Subset(data, [int(index) for index in getattr(sampler, "indices", sampler)])
    whole = type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
    require(
        whole and not getattr(sampler, "replacement", False) and len(sampler) == _length(data),
        f"{name} is a DataLoader with a {type(sampler).__name__} that chooses its examples, and fedpriv draws the "
        "batches itself: give a Subset of the client's rows, and weigh classes in the loss.",
    )
    return data


def _origins(data: Any, size: int) -> np.ndarray:
    base, rows = unwrapped(data)
    if not size:
        return np.empty(0, np.uint64)
    if type(base) is ConcatDataset:
        whole = np.concatenate([_origins(part, _length(part) or 0) for part in base.datasets])
        return whole if rows is None else whole[rows]
    if rows is None and are_columns(base):
        base = Columns(base if isinstance(base, Mapping) else tuple(base)).leaves[0]
    return combined(np.array([id(base)]), np.arange(size) if rows is None else rows % len(base))


def _mapped(columns: Any, change: Any) -> Any:
    if isinstance(columns, Mapping):
        return {key: change(column) for key, column in columns.items()}
    first = columns[0]
    several = isinstance(first, tuple) and len(first) > 1 and all(getattr(each, "ndim", 0) for each in first)
    nested = isinstance(first, Mapping) or (
        several and all(len(each) == _length(columns[-1]) for each in first)
    )
    return (_mapped(first, change) if nested else change(first), *map(change, columns[1:]))


def _length(value: Any) -> int | None:
    return len(value) if hasattr(value, "__len__") and getattr(value, "ndim", None) != 0 else None
