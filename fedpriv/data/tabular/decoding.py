"""Turns a text file in any common character set into UTF-8."""

import codecs
import re

from fedpriv.core.errors import InputError, require
from fedpriv.data.tabular.libraries import not_installed

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "big5"]
_SAMPLE_BYTES = 1 << 16


def to_utf8(data: bytes, name: str, charset: str | None = None) -> tuple[bytes, list[str]]:
    """The text without its byte-order mark, and a note if the character set had to be guessed."""
    notes = []
    charset = next((c for mark, c in _MARKS if data.startswith(mark)), charset) or _unmarked_utf16(data)
    data = data.removeprefix(codecs.BOM_UTF8)
    if charset is None:
        head = data[:_SAMPLE_BYTES].rstrip(b"\0")
        require(
            len(re.findall(rb"[\x01-\x08\x0e-\x19]", head)) <= len(head) // 50,
            f"{name} is not a CSV, TSV, Parquet or xlsx file: save it as one of those.",
        )
        if not _is_utf8(data):
            lines = data.splitlines(keepends=True)
            guess = _guess(b"".join(line for line in lines if not _is_utf8(line))[:_SAMPLE_BYTES], name)
            notes.append(f"{name} is not UTF-8 and was read as {guess}; set data.charset if that is wrong.")
            if guess == "cp1252":  # Line by line, since joined exports mix it with UTF-8.
                data = b"".join(line if _is_utf8(line) else _western(line) for line in lines)
            else:
                charset = guess
    if charset is not None:
        try:
            data = data.decode(charset).removeprefix("\ufeff").encode()
        except (UnicodeError, LookupError):
            raise InputError(
                f"{name} is not {charset} text: set data.charset, or save it as UTF-8."
            ) from None
    return data.replace(b"\0", b"").removesuffix(b"\x1a"), notes


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _western(line: bytes) -> bytes:
    try:
        return line.decode("cp1252").encode()
    except UnicodeDecodeError:
        return line.decode("latin-1").encode()


def _unmarked_utf16(data: bytes) -> str | None:
    head = data[:400]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 5 and min(even, odd) < len(head) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _guess(sample: bytes, name: str) -> str:
    """Western text has accents here and there; other scripts fill whole words with high bytes."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    if sum(runs) < 1.6 * len(runs):
        return "cp1252"
    try:
        from charset_normalizer import from_bytes
    except ImportError as error:
        raise not_installed(error) from None
    best = from_bytes(
        sample[: sample.rfind(b"\n") + 1] or sample, cp_isolation=[*_OTHER_SCRIPTS, "cp1252"]
    ).best()
    if best is None:
        raise InputError(f"{name} is in an unknown character set: set data.charset, or save it as UTF-8.")
    return best.encoding
