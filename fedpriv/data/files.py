"""Finding and opening the user's files, within the size limits."""

import codecs
import gzip
import importlib
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType

from fedpriv.core.errors import InputError, require
from fedpriv.data.databases import refuse_database

MIB = 2**20
MOST_ARRAY_BYTES = 4096 * MIB
"""Of a source's prepared inputs and targets, which are held in memory."""
_GZIP_MAGIC = b"\x1f\x8b"
CHARSETS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_TERMINAL_CODES = bytes.maketrans(b"\x1a\x1b", b"  ")
"""The end-of-file mark and colour codes, which chardet counts as signs of a binary file."""
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")


def optional_library(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This data source needs {module} ({error}): install the `{extra}` extra, "
            f"with pip install 'fedpriv[{extra}]'."
        ) from None


def existing(key: str, value: str | None) -> Path:
    require(bool(value), f"{key} is missing: give the path of your data.")
    path = Path(str(value)).expanduser()
    require(path.exists(), f"{key}={value} does not exist: check the path, which starts from {Path.cwd()}.")
    refuse_database(path)
    return path


def files_under(path: Path, pattern: str = "*") -> list[Path]:
    """The file itself, or a folder's files at any depth, in order and without the hidden ones."""
    if not path.is_dir():
        return [path]
    found, visited, folders = [], set(), [path]
    while folders:
        folder = folders.pop()
        if folder.resolve() in visited:
            continue
        visited.add(folder.resolve())
        try:
            entries = sorted(folder.iterdir(), reverse=True)
        except OSError as error:
            raise InputError(f"{folder} cannot be listed ({error.strerror}): check its owner.") from None
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                continue
            if entry.is_dir():
                folders.append(entry)
            elif entry.match(pattern):
                found.append(entry)
    return sorted(found)


def train_and_test(path: Path) -> tuple[Path, Path | None]:
    """The `train` and `test` folders inside `path`, or `path` alone where it has no `train` folder."""
    if not (path / "train").is_dir():
        return path, None
    return path / "train", path / "test" if (path / "test").is_dir() else None


def plain_name(file: Path) -> Path:
    """The name without `.gz`."""
    return Path(file.stem if file.suffix.lower() == ".gz" else file.name)


def read_bytes(file: Path, check: Callable[[int, int], None]) -> bytes:
    """A file's content, unpacked if it is gzipped. `check(packed, unpacked)` sees the sizes as they grow."""
    refuse_database(file)
    try:
        check(size := file.stat().st_size, size)
        with file.open("rb") as raw:
            if raw.peek(2)[:2] != _GZIP_MAGIC:
                return raw.read()
            pieces, unpacked = list[bytes](), 0
            with gzip.open(raw) as stream:
                while piece := stream.read(4 * MIB):
                    if not pieces:
                        refuse_database(file, piece)
                    check(raw.tell(), unpacked := unpacked + len(piece))
                    pieces.append(piece)
            return b"".join(pieces)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(
            f"{file} cannot be read: it is a damaged or incomplete gzip file. Copy it again."
        ) from None
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}): check the path and its owner.") from None


def check_charset(charset: str | None) -> None:
    try:
        codecs.lookup(charset or "utf-8")
    except LookupError:
        raise InputError(f"data.charset={charset} is not known: try cp1252 or utf-16.") from None


def decode(data: bytes, among: Collection[str] = CHARSETS, charset: str | None = None) -> tuple[str, str]:
    """The text and its character set, or `UnicodeError`. Only a byte-order mark overrides `charset`."""
    import chardet

    printable = data.translate(_TERMINAL_CODES)
    found = chardet.detect(printable, max_bytes=len(data) + 1, include_encodings=among)["encoding"]
    if not (charset := found if found in ("UTF-8-SIG", "UTF-16", "UTF-32") else charset or found):
        raise UnicodeError
    return data.decode(charset).removeprefix("\ufeff"), codecs.lookup(charset).name


def read_text(file: Path, most_bytes: int, charset: str | None = None) -> str:
    """A text file, gzipped or not, with its lines ending in `\\n`."""
    too_large = f"{file} is past the limit of {most_bytes // MIB:,} MiB, unpacked: use a part of it."
    not_text = f"{file} is not text in a known encoding: save it as UTF-8, or leave it out."
    try:
        text = decode(
            read_bytes(file, lambda _, size: require(size <= most_bytes, too_large)), charset=charset
        )[0]
    except UnicodeError:
        raise InputError(not_text) from None
    require("\0" not in text, not_text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_size(size: int) -> None:
    """Call it before allocating `size` bytes of examples."""
    require(
        size <= MOST_ARRAY_BYTES,
        f"The examples would take at least {size // MIB:,} MiB of memory, past the limit of "
        f"{MOST_ARRAY_BYTES // MIB:,} MiB: use fewer or smaller ones.",
    )
