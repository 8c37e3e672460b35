"""New rows for a model that was trained from Python, in any form that its data could have had."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedpriv.core.errors import InputError, require
from fedpriv.data.sources.example_form import ExampleForm, as_array, described
from fedpriv.data.sources.example_sets import ExampleSet
from fedpriv.data.sources.on_demand import collated, fetched
from fedpriv.models.adapter import ModelCall

_ROWS = 64


def input_batches(call: ModelCall, rows: Any) -> Iterator[list[np.ndarray]]:
    """The model's inputs, in the order of the rows. Labels are ignored. Rows of varying shape come one at a time."""
    form = call.form
    if (columns := _columns(form, rows)) is not None:
        yield columns
        return
    require(
        hasattr(rows, "__len__") or isinstance(rows, IterableDataset),
        f"The input is {described(rows)}: give rows like those of training.",
    )
    listed = not isinstance(rows, Dataset | DataLoader) and isinstance(rows, list | tuple)
    each = ExampleSet("the input", rows, rows) if listed else ExampleSet.of(rows, "the input", None)
    require(len(each) > 0, "There is no row in the input: give some.")
    step = 1 if call.varying else _ROWS
    for first in range(0, len(each), step):
        items = [fetched(each, index) for index in range(first, min(first + step, len(each)))]
        if each.collate:
            yield _arrays(form, collated(each, items), labelled=True)
            continue
        examples = [_arrays(form, item, labelled=isinstance(item, tuple)) for item in items]
        yield [as_array(column, "The input", keep_bool=True) for column in zip(*examples, strict=True)]


def _columns(form: ExampleForm, rows: Any) -> list[np.ndarray] | None:
    """Where `rows` is a batch: an array, or a tuple or mapping of the inputs' arrays."""
    if isinstance(rows, Mapping):
        parts = _inputs(form, rows, labelled=False)
    elif isinstance(rows, tuple) and form.count > 1:
        parts = list(rows)
    elif hasattr(rows, "__array__") or (isinstance(rows, list | tuple) and _numbers_of_one_shape(form, rows)):
        parts = [rows]
    else:
        return None
    arrays = [as_array(part, "The input", keep_bool=True) for part in parts]
    require(
        len(arrays) == form.count and len({array.shape[:1] for array in arrays}) == 1 and arrays[0].ndim > 0,
        f"The model takes {_wanted(form)}, and the input has shapes {[list(array.shape) for array in arrays]}: give "
        "each a row for every example, several in a tuple or mapping.",
    )
    return arrays


def _numbers_of_one_shape(form: ExampleForm, rows: Any) -> bool:
    try:
        return form.count == 1 and len(rows) > 0 and np.asarray(rows).dtype.kind in "biuf"
    except (TypeError, ValueError, RuntimeError):
        return False


def _arrays(form: ExampleForm, item: Any, *, labelled: bool) -> list[np.ndarray]:
    return [as_array(part, "The input", keep_bool=True) for part in _inputs(form, item, labelled=labelled)]


def _inputs(form: ExampleForm, item: Any, *, labelled: bool) -> list[Any]:
    """`labelled`: whether a sequence may hold a label too."""
    try:
        if isinstance(item, Mapping) and form.names:
            return [item[name] for name in form.names]
        if isinstance(item, tuple | list) and (labelled or form.count > 1):
            wrapped = form.nested and any(isinstance(part, tuple | list | Mapping) for part in item)
            return form.split(item)[0] if wrapped or len(item) != form.count else list(item)
        if form.count == 1 and not isinstance(item, Mapping | str):
            return [item]
    except (LookupError, TypeError):
        pass
    raise InputError(
        f"The model takes {_wanted(form)}, which {described(item)} of the input does not hold: give rows like those "
        "of training, or a DataLoader with their collate_fn."
    )


def _wanted(form: ExampleForm) -> str:
    return ", ".join(form.names) or ("one input" if form.count == 1 else f"{form.count} inputs")
