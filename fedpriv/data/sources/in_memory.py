"""Clients' data that is already in Python: torch data sets, or pairs of arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedpriv.core.errors import InputError, require
from fedpriv.core.task import TaskSpec
from fedpriv.data import legacy
from fedpriv.data.base import RULES, DataRequest, Examples, FederatedData
from fedpriv.data.files import check_size
from fedpriv.data.identity import combined, copy_numbers, row_digests
from fedpriv.data.placement import Units, grouped, place, within_users
from fedpriv.data.preprocessing.records import distinct
from fedpriv.data.record_identity import label_key, pool_of
from fedpriv.data.split import HoldOut, federate
from fedpriv.data.user_ids import find_users

_FORMS = "give a torch Dataset of (x, y) pairs, or a tuple (x, y) of arrays or tensors"
_SHARED = (
    "Some rows of one data set lie with several clients, so no ε covers those rows or the people behind them."
)
_TESTED = "Some training rows are in the test set too, which is treated as public."
_REPEATS = "distinct row"


@dataclass(frozen=True)
class FromPython:
    """Stands for the data in the stored settings of a `fedpriv.run`, with what a resume must repeat."""

    task: str = ""
    loss: str | None = None
    frozen: str = ""
    """A digest of the weights and buffers that are not trained, and so are in no checkpoint."""

    def load(self, request: DataRequest) -> NoReturn:
        raise InputError(
            "This run was started from Python, and its folder holds neither the data nor the model's code: "
            "continue it with the same call to fedpriv.run, adding resume=FOLDER."
        )

    def read(self, schema: dict[str, Any] | None, *, labelled: bool = True) -> NoReturn:
        raise InputError("This run's data came from Python, so no file is read for it: use fedpriv.load.")


@dataclass(frozen=True)
class Gathered:
    """Copies of everyone's examples, before the task is known."""

    train: Examples
    test: Examples | None
    users: int
    notes: tuple[str, ...]
    caveats: tuple[str, ...]
    user_ids: Sequence[str] = ()
    """The keys of a mapping, or the positions in a list."""

    def converted(self, convert: Callable[[Examples], Examples]) -> "Gathered":
        return replace(self, train=convert(self.train), test=self.test and convert(self.test))

    def federated(self, task: TaskSpec, request: DataRequest) -> FederatedData:
        hold_out: HoldOut = "users" if self.users >= 20 else "rows"
        if request.rules != 1:
            return place(self._units(task), request, 0, hold_out).federated(
                self.train,
                np.arange(len(self.train.y)),
                task,
                test=self.test,
                notes=self.notes,
                caveats=self.caveats,
                group_name=None if self.train.groups is None else _REPEATS,
            )
        return federate(
            self.train,
            task,
            request,
            test=self.test,
            test_fraction=0,
            hold_out=hold_out,
            empty_users=np.setdiff1d(np.arange(self.users), np.asarray(self.train.owners)).tolist(),
            notes=self.notes,
            caveats=(*self.caveats, legacy.BY_POSITION),
        )

    def _units(self, task: TaskSpec) -> Units:
        """A row and its repeats are known by their content together. The classes are the model's, so public."""
        x, y, owners, groups = self.train.x, self.train.y, self.train.owners, self.train.groups
        content = within_users(combined(row_digests(x), row_digests(y)), owners, self.user_ids)
        spellings, codes = distinct(y.reshape(len(y)) if y.size == len(y) else np.zeros(len(y)))
        keys = [label_key(text, task.kind == "regression", None) for text in spellings]
        classes = range(task.outputs if task.kind == "classification" and y.size == len(y) else 0)
        pool = pool_of(content, keys, codes, list(map(str, classes)))
        groups = np.arange(len(y)) if groups is None else groups
        sums = np.zeros(groups.max() + 1, np.uint64)
        np.add.at(sums, groups, content)
        return Units(grouped(pool, groups, combined(sums, copy_numbers(sums))[groups]), owners, self.user_ids)


def gather(clients: Any, test: Any, rules: int = RULES) -> Gathered:
    """`clients` is a sequence of data sets, or a mapping of them by user. Each example is read once."""
    require(
        isinstance(clients, Mapping | Sequence) and not isinstance(clients, str) and len(clients) > 0,
        f"clients must be a list with a data set for each client, or a mapping by user, not {_kind(clients)}. "
        "To split one data set, give [data] with partition='dirichlet'.",
    )
    keys = list(clients) if isinstance(clients, Mapping) else range(len(clients))
    numbers, notes, ids = np.arange(len(keys)), [], list(map(str, range(len(keys))))
    if isinstance(clients, Mapping):
        users = find_users(*distinct(keys), legacy.user_rule(rules))
        numbers, notes, ids = users.owners, list(users.notes), users.ids
        if (numbers < 0).any():
            raise InputError(
                f"clients[{keys[numbers.argmin()]!r}] names no user: rename it, or leave it out."
            )
    order = np.argsort(numbers, kind="stable")
    sets = {f"clients[{keys[index]!r}]": clients[keys[index]] for index in order}
    x, y, sizes = _joined(sets)
    held_out = None if test is None else Examples(*_joined({"test": test})[:2])
    if held_out is not None:
        _require_alike("test", (held_out.x, held_out.y), (x, y))
    owners = np.repeat(numbers[order], sizes)
    groups = None if rules == 1 else _repeats(sets.values(), sizes, owners)
    if groups is not None:
        notes.append(
            "A row that a Subset repeats is protected, held out and placed together with its repeats."
        )
    train = Examples(x, y, owners, groups=groups)
    return Gathered(train, held_out, len(ids), tuple(notes), _overlaps(sets.values(), test), ids)


def as_array(values: Any, name: str) -> np.ndarray:
    """float32, or int64 for whole numbers."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":  # such as a data frame with both truth values and numbers
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(0, object)
    require(
        array.dtype.kind in "biuf",
        f"{name} holds something other than numbers of one shape: make each input one tensor, and each label "
        "a class number or a target.",
    )
    check_size(4 * array.size)
    with np.errstate(over="ignore"):
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
    require(
        bool(np.isfinite(array).all()),
        f"{name} holds NaN or infinity: fill those values, or drop their rows.",
    )
    return array


def _joined(sets: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, list[int]]:
    parts: list[tuple[np.ndarray, np.ndarray]] = []
    sizes, size = [], 0
    for name, data in sets.items():
        x, y = _arrays(data, name)
        sizes.append(len(y))
        if len(y):
            parts.append((x, y))
            _require_alike(name, parts[-1], parts[0])
            size += x.nbytes + y.nbytes
            check_size(size)
    require(bool(parts), f"There is no example in {'test' if 'test' in sets else 'any client'}: give some.")
    x, y = (as_array(np.concatenate(arrays), "The data") for arrays in zip(*parts, strict=True))
    return x, y, sizes


def _require_alike(name: str, part: Sequence[np.ndarray], first: Sequence[np.ndarray]) -> None:
    for what, own, usual in zip(("inputs", "labels"), part, first, strict=True):
        require(
            own.shape[1:] == usual.shape[1:],
            f"The {what} of {name} have shape {list(own.shape[1:])}, and the first client's "
            f"{list(usual.shape[1:])}: give them all one shape, by padding or resizing.",
        )


def _arrays(data: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    require(
        not isinstance(data, DataLoader),
        f"{name} is a DataLoader, and fedpriv draws the batches itself: give its data set, as a Subset if the "
        "loader has a sampler.",
    )
    base, rows = _unwrapped(data)
    if type(base) is TensorDataset and len(base.tensors) == 2:
        require(
            rows is None or bool(((-len(base) <= rows) & (rows < len(base))).all()),
            f"{name} is a Subset with an index outside its {len(base):,} rows: correct its indices.",
        )
        data = base.tensors if rows is None else tuple(tensor[torch.tensor(rows)] for tensor in base.tensors)
    elif not _is_pair(data):
        data = _columns(data, name)
    x, y = (as_array(values, name) for values in data)
    require(
        min(x.ndim, y.ndim) > 0 and len(x) == len(y),
        f"{name} has inputs of shape {list(x.shape)} and labels of shape {list(y.shape)}: give each a row "
        "for every example.",
    )
    return x, y


def _is_pair(data: Any) -> bool:
    """A tuple of two is inputs and labels. So is a list of two arrays; any other list holds examples."""
    return (
        isinstance(data, tuple) or (isinstance(data, list) and all(hasattr(v, "shape") for v in data))
    ) and len(data) == 2


def _columns(data: Any, name: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "dtype")
    streamed = isinstance(data, IterableDataset)
    require(
        streamed or (indexed and not isinstance(data, str | Mapping)), f"{name} is {_kind(data)}: {_FORMS}."
    )
    inputs, labels, size = [], [], 0
    for item in data if streamed else (data[index] for index in range(len(data))):
        require(
            isinstance(item, tuple | list) and len(item) == 2,
            f"An example of {name} is {_kind(item)}, not a pair (x, y): {_FORMS}.",
        )
        # Copied, since a data set may hand out the same buffer again.
        inputs.append(as_array(item[0], name).copy())
        labels.append(as_array(item[1], name).copy())
        size += inputs[-1].nbytes + labels[-1].nbytes
        check_size(size)
    return inputs, labels


def _unwrapped(data: Any) -> tuple[Any, np.ndarray | None]:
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


def _repeats(sets: Iterable[Any], sizes: list[int], owners: np.ndarray) -> np.ndarray | None:
    """One number for a client's examples that are the same row of one data set. `None` if no row repeats."""
    sources = []
    for data, size in zip(sets, sizes, strict=True):
        base, rows = _unwrapped(data)
        rows = np.arange(size) if rows is None or not size else rows % len(base)
        sources.append(combined(np.array([id(base)]), rows))
    rows, groups = np.unique(combined(np.concatenate(sources), owners), return_inverse=True)
    return groups if len(rows) < len(groups) else None


def _overlaps(sets: Iterable[Any], test: Any) -> tuple[str, ...]:
    """Only what shows without comparing values: the same object twice, or Subsets that share rows."""
    held: dict[int, list[np.ndarray]] = {}
    for data in sets:
        key, rows = _rows(data)
        held.setdefault(key, []).append(rows)
    joined = {key: np.concatenate(parts) for key, parts in held.items()}
    shared = any(len(np.unique(rows)) < len(rows) for rows in joined.values())
    key, rows = _rows(test)
    tested = test is not None and key in joined and bool(np.isin(rows, joined[key]).any())
    return (_SHARED,) * shared + (_TESTED,) * tested


def _rows(data: Any) -> tuple[int, np.ndarray]:
    base, rows = _unwrapped(data)
    base = base[0] if _is_pair(base) else base
    count = len(base) if hasattr(base, "__len__") else 1
    return id(base), np.arange(count) if rows is None else np.unique(rows % max(count, 1))


def _kind(value: Any) -> str:
    size = f" of {len(value)}" if isinstance(value, tuple | list | dict) else ""
    return f"a {type(value).__name__}{size}"
