"""Small files that change whole or not at all, and the locks that show a process to be running."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from fedpriv.core.errors import InputError, require
from fedpriv.core.files import atomic_write

FORMAT = 1


def write(path: Path, text: str) -> None:
    """Durably, and readable by its owner alone."""
    try:
        atomic_write(path, text, private=True, durable=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}): mend that and try again.") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {path} cannot be made ({error.strerror}): choose another.") from None


def read(path: Path, most_bytes: int) -> str:
    try:
        require(path.is_file(), f"{path} is not a file: check the path.")
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}): check who owns it.") from None
    require(len(content) <= most_bytes, f"{path} is over {most_bytes:,} bytes, so it is not the right file.")
    return content.decode("utf-8-sig", errors="replace")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write(path, json.dumps({"format": FORMAT, **values}, indent=1) + "\n")


def read_json(path: Path, most_bytes: int = 1 << 26) -> dict[str, Any]:
    text = read(path, most_bytes)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    return versioned(path, values)


def versioned(path: Path, values: Any) -> dict[str, Any]:
    """A file's fields, less its format."""
    require(
        isinstance(values, dict) and type(values.get("format")) is int,
        f"{path} is damaged, or is not a file of `fedpriv deploy`: restore it from a copy.",
    )
    require(values["format"] == FORMAT, f"{path} is from another version of fedpriv: upgrade to read it.")
    return {key: value for key, value in values.items() if key != "format"}


@contextlib.contextmanager
def running(folder: Path, what: str) -> Iterator[None]:
    """Marks the folder as in use. The system frees the mark when its holder dies."""
    lock = filelock.FileLock(folder / "running.lock")
    try:
        lock.acquire(timeout=1)  # `is_running` holds it for an instant
    except filelock.Timeout:
        raise InputError(f"{what} is already running on {folder}: stop it, or use another folder.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}): check who owns it.") from None
    try:
        yield
    finally:
        lock.release()


def is_running(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / "running.lock", timeout=0.1):
            return False
    except filelock.Timeout:
        return True
