"""NumPy archives of inputs, labels and users. Nothing in them is ever unpickled."""

import re
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from fedpriv.core.bounds import Positive
from fedpriv.core.errors import InputError, require
from fedpriv.data.files import check_size, existing
from fedpriv.data.preprocessing.records import Records, reshaped
from fedpriv.data.preprocessing.schema import Schema
from fedpriv.data.preprocessing.targets import with_channels
from fedpriv.data.sources.file_source import FileSource

_USUAL_USER_ARRAYS = ("user", "users", "user_id", "user_ids", "client", "clients", "client_id", "client_ids")
_USUAL_ARRAYS = {"x": ("X", "images"), "y": ("Y", "labels")}
"""What the default names also stand for."""
_SPLITS = ("train", "test", "val", "valid", "validation")
_MARK = re.compile(rf"^(?:{'|'.join(_SPLITS)})_|_(?:{'|'.join(_SPLITS)})$")


@dataclass(frozen=True)
class Npz(FileSource):
    """Arrays named `x`, `y` and `user`, or by split: `x_train` and `x_test`, or `train_images` and so on."""

    name: ClassVar[str] = "npz"

    test_split: str | None = "auto"
    features: str = "x"
    label: str | list[str] = "y"
    user: str | None = None
    task: Literal[
        "auto", "classification", "regression", "multi_label", "survival", "segmentation", "reconstruction"
    ] = "auto"
    classes: tuple[str | int, ...] = ()
    shape: tuple[int, ...] | None = None
    mean: float | None = None
    std: Positive | None = None

    def __post_init__(self) -> None:
        FileSource.__post_init__(self)
        require(bool(self.label), "data.label is empty: name the array of classes or targets.")
        require(
            not self.classes or self.task in ("auto", "classification", "multi_label", "segmentation"),
            f"data.task={self.task} has no classes: remove data.classes.",
        )

    def records(self, path: Path, schema: Schema | None, labelled: bool) -> Records:
        return self._for(schema)._first_of(path, ("", "test", None), labelled)

    def training_records(self, schema: Schema | None, labelled: bool) -> Records:
        path, source = existing("data.path", self.path), self._for(schema)
        if not labelled:
            return source._first_of(path, (None, "", "train", "test"), False)
        records = source._first_of(path, (None, "train", ""), True)
        scored = None if self.test_path else source._test_split(path)
        unused = [split for split in source._other_splits(_array_names(path)) if split != scored]
        return records.noting(
            *[f"The archive's {scored} split is the test set, and counts as public."] * bool(scored),
            *[f"Not used: the {' and '.join(unused)} split; data.test_split chooses."] * bool(unused),
        )

    def bundled_test_records(self, schema: Schema | None) -> Records | None:
        path, source = existing("data.path", self.path), self._for(schema)
        return source._first_of(path, (split,), True) if (split := source._test_split(path)) else None

    def _for(self, schema: Schema | None) -> Self:
        """A copy with the schema's task, which decides the arrays that are read."""
        return self if schema is None else self._with("task", schema.task)

    @property
    def _labels(self) -> list[str]:
        names = [self.label] if isinstance(self.label, str) else list(self.label)
        return [] if self.task == "reconstruction" else names

    def _test_split(self, path: Path) -> str | None:
        present = _array_names(path)
        if self.test_split != "auto":
            require(
                self.test_split is None or self.test_split in self._other_splits(present, self.test_split),
                f"data.test_split={self.test_split} is not a labelled split of {path} beside the training one: "
                f"it holds {', '.join(present)}.",
            )
            return self.test_split
        return next(iter(self._other_splits(present)), None)

    def _other_splits(self, present: list[str], *further: str) -> list[str]:
        """Those with inputs and labels, but for the one that trains."""
        training = self._find(self.features, self._split(present, (None, "train", "")), present)
        return [
            split
            for split in (("test",) if self.rules == 1 else (*_SPLITS[1:], *further))
            if self._find(self.features, split, present) not in (None, training)
            and all(self._find(name, split, present) for name in self._labels)
        ]

    def _split(self, present: list[str], splits: tuple[str | None, ...]) -> str | None:
        return next((split for split in splits if self._find(self.features, split, present)), None)

    def _find(self, name: str, split: str | None, present: list[str]) -> str | None:
        """The array that `name` stands for in a split. In split `None` it is as given, and in "" it has no mark."""
        if self.rules == 1 or split is None:
            spellings = [f"{name}_{split}" if split else name]
        else:
            stems = (stem := _MARK.sub("", name, 1), *_USUAL_ARRAYS.get(stem, ()))
            forms = (f"{{}}_{split}", f"{split}_{{}}") if split else ("{}",)
            spellings = [form.format(stem) for stem in stems for form in forms]
        return next((spelling for spelling in spellings if spelling in present), None)

    def _first_of(self, path: Path, splits: tuple[str | None, ...], labelled: bool) -> Records:
        present = _array_names(path)
        split = self._split(present, splits)
        features = self._find(self.features, split, present) or self.features
        if (
            as_given := split is None and self.rules > 1
        ):  # The other arrays come from the split that the inputs' name marks.
            split = mark[0].strip("_") if (mark := _MARK.search(features)) else ""

        def find(name: str) -> str | None:
            return name if as_given and name in present else self._find(name, split, present)

        x = _array(path, "data.features", features)
        require(
            x.dtype.kind in "biuf" and x.ndim > 0,
            f"The array {features} in {path} is not rows of numbers: for text, use data=text.",
        )
        segments = self.task == "segmentation"  # The masks show which axis holds the channels.
        x = reshaped(channels_first(x) if self.shape is None and not segments else x, self.shape)
        if not labelled:
            return Records(x)
        names = [find(name) or _marked(name, split) for name in self._labels]
        labels = _labels(path, names, len(x))
        if segments and labels is not None:
            labels = _without_channel(labels)
            x = with_channels(x, labels.shape[1:])
        medmnist = (features, names) == ("train_images", ["train_labels"])
        flags = medmnist and labels is not None and labels.ndim == 2 and labels.dtype == np.uint8
        records = Records(
            x, labels, classes=tuple(map(str, self.classes)), task="multi_label" if flags else None
        )
        user = next(filter(None, map(find, [self.user] if self.user else _USUAL_USER_ARRAYS)), None)
        if self.user and user is None and (as_given or split in (None, "", "train")):
            user = _marked(self.user, split)
        if user is None:
            return records.noting(f"{path.name} holds {', '.join(present)}; none names users.")
        users = _column(path, "data.user", user, len(x))
        require(users.ndim == 1, f"The array {user} in {path} must hold one user a row: correct it.")
        return replace(records, users=users).noting(f"Users come from the array {user}.")


def _labels(path: Path, names: list[str], rows: int) -> np.ndarray | None:
    """Several arrays, or the fields of one as scikit-survival makes it, become the columns of one."""
    arrays = [_column(path, "data.label", name, rows) for name in names]
    if len(arrays) < 2 and not any(array.dtype.names for array in arrays):
        return arrays[0] if arrays else None
    try:
        columns = [structured_to_unstructured(array) if array.dtype.names else array for array in arrays]
        return np.column_stack(columns).astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"The labels {', '.join(names)} in {path} must each be a number, or a row of them, for every input."
        ) from None


def _without_channel(masks: np.ndarray) -> np.ndarray:
    single = [axis for axis in (1, -1) if masks.ndim > 2 and masks.shape[axis] == 1]
    return masks.squeeze(single[0]) if single else masks


def _marked(name: str, split: str | None) -> str:
    """For a message about an array that is missing."""
    return f"{name}_{split}" if split and not _MARK.search(name) else name


def _array_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz archive ({error}): write it with numpy.savez.") from None
    check_size(sum(member.file_size for member in members))
    return [member.filename.removesuffix(".npy") for member in members if member.filename.endswith(".npy")]


def _array(path: Path, key: str, name: str) -> np.ndarray:
    present = _array_names(path)
    require(name in present, f"{path} has no array {name}: set {key} to one of {', '.join(present)}.")
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"The array {name} in {path} cannot be read ({error}): save it as numbers or astype(str)."
        ) from None


def _column(path: Path, key: str, name: str, rows: int) -> np.ndarray:
    values = _array(path, key, name)
    require(
        values.shape[:1] == (rows,),
        f"Array {name} in {path} has shape {list(values.shape)}, for {rows:,} inputs: give each a row.",
    )
    return values.reshape(rows) if values.size == rows else values


def channels_first(x: np.ndarray) -> np.ndarray:
    """Bytes of shape [n, height, width] or [n, height, width, channels] are images."""
    if x.dtype == np.uint8 and x.ndim == 3:
        return x[:, None]
    return (
        x.transpose(0, 3, 1, 2) if x.dtype == np.uint8 and x.ndim == 4 and x.shape[3] <= 4 < x.shape[1] else x
    )
