"""NumPy archives of inputs, labels and users. Nothing in them is ever unpickled."""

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
_TRAIN, _TEST = "_train", "_test"


@dataclass(frozen=True)
class Npz(FileSource):
    """Arrays named `x`, `y` and `user`, or `x_train`, `x_test` and so on."""

    name: ClassVar[str] = "npz"

    features: str = "x"
    label: str = "y"
    user: str | None = None
    task: Literal["auto", "classification", "regression"] = "auto"
    shape: tuple[int, ...] | None = None
    mean: float | None = None
    std: Positive | None = None

    def records(self, path: Path, schema: Schema | None, labelled: bool) -> Records:
        return self._first_of(path, ("", _TEST), labelled)

    def training_records(self, schema: Schema | None, labelled: bool) -> Records:
        return self._first_of(existing("data.path", self.path), ("", _TRAIN), labelled)

    def bundled_test_records(self, schema: Schema | None) -> Records | None:
        path = existing("data.path", self.path)
        return self._first_of(path, (_TEST,), True) if self.features + _TEST in _array_names(path) else None

    def _first_of(self, path: Path, suffixes: tuple[str, ...], labelled: bool) -> Records:
        present = _array_names(path)
        suffix = next((suffix for suffix in suffixes if self.features + suffix in present), "")
        x = _array(path, "data.features", self.features + suffix)
        require(
            x.dtype.kind in "biuf" and x.ndim > 0,
            f"The array {self.features + suffix} in {path} is not rows of numbers: for text, use data=text.",
        )
        x = reshaped(channels_first(x) if self.shape is None else x, self.shape)
        if not labelled:
            return Records(x)
        labels = _column(path, "data.label", self.label + suffix, len(x))
        user = self.user or next((name for name in _USUAL_USER_ARRAYS if name + suffix in present), None)
        if user is None or (suffix == _TEST and user + suffix not in present):
            return Records(x, labels, notes=(f"{path.name} holds {', '.join(present)}; none names users.",))
        users = _column(path, "data.user", user + suffix, len(x))
        require(users.ndim == 1, f"The array {user + suffix} in {path} must hold one user a row: correct it.")
        return Records(x, labels, users, (f"Users come from the array {user + suffix}.",))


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
