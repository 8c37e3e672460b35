"""NumPy archives of inputs, labels and users. Nothing in them is ever unpickled."""

import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from fedpriv.core.bounds import Positive
from fedpriv.core.errors import InputError, require
from fedpriv.data.files import check_size, existing
from fedpriv.data.preprocessing.records import Records, reshaped
from fedpriv.data.preprocessing.schema import Schema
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
    label: str = "y"
    user: str | None = None
    task: Literal["auto", "classification", "regression"] = "auto"
    shape: tuple[int, ...] | None = None
    mean: float | None = None
    std: Positive | None = None

    def records(self, path: Path, schema: Schema | None, labelled: bool) -> Records:
        return self._first_of(path, ("", "test", None), labelled)

    def training_records(self, schema: Schema | None, labelled: bool) -> Records:
        path = existing("data.path", self.path)
        records = self._first_of(
            path, (None, "train", "") if labelled else (None, "", "train", "test"), labelled
        )
        present, scored = _array_names(path), None if self.test_path else self._test_split(path)
        if labelled and (others := self._other_splits(present)):
            used = f"The archive's {scored} split is the test set, and counts as public. " * bool(scored)
            unused = [split for split in others if split != scored]
            spare = f"Not used: the {' and '.join(unused)} split; data.test_split chooses." * bool(unused)
            return records.noting((used + spare).strip())
        return records

    def bundled_test_records(self, schema: Schema | None) -> Records | None:
        path = existing("data.path", self.path)
        return self._first_of(path, (split,), True) if (split := self._test_split(path)) else None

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
            and self._find(self.label, split, present)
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
        x = reshaped(channels_first(x) if self.shape is None else x, self.shape)
        if not labelled:
            return Records(x)
        labels = _column(path, "data.label", find(self.label) or _marked(self.label, split), len(x))
        user = next(filter(None, map(find, [self.user] if self.user else _USUAL_USER_ARRAYS)), None)
        if self.user and user is None and (as_given or split in (None, "", "train")):
            user = _marked(self.user, split)
        if user is None:
            return Records(x, labels, notes=(f"{path.name} holds {', '.join(present)}; none names users.",))
        users = _column(path, "data.user", user, len(x))
        require(users.ndim == 1, f"The array {user} in {path} must hold one user a row: correct it.")
        return Records(x, labels, users, (f"Users come from the array {user}.",))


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
