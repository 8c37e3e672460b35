"""Files whose rows end in a semicolon that is not their separator, such as WISDM's raw readings."""

import re

_SAMPLE_BYTES = 1 << 20
_SAMPLE_ROWS = 200
_ENDING = re.compile(rb";[; \t]*+(?=[\r\n]|\Z)")
_AFTER_A_NUMBER = re.compile(rb'\d"?[ ,]*;[; ]*\Z')
_INNER = re.compile(rb'(?<![^\r\n])[^\r\n;"]*+;[^\r\n"]*+(?![^\r\n])')


def ends_in_semicolons(data: bytes) -> bool:
    """Whether nearly all rows do. Under a header that does not, only numbers show it: texts may end in one."""
    lines = [line.rstrip() for line in data[:_SAMPLE_BYTES].splitlines()[:_SAMPLE_ROWS] if line.strip()]
    ended = [line for line in lines[1:] if line.endswith(b";")]
    if not lines or not lines[0].endswith(b";"):
        ended = [line for line in ended if _AFTER_A_NUMBER.search(line[-40:])]
    return len(ended) > 0.8 * max(len(lines) - 1, 0)


def without_semicolons(data: bytes) -> bytes:
    return _ENDING.sub(b"", data)


def one_row_a_line(data: bytes, separator: str, width: int) -> bytes:
    """Splits a line at its semicolons if each piece is a whole row of `width` cells."""

    def rows(line: re.Match[bytes]) -> bytes:
        pieces = line[0].split(b";")
        whole = all(piece.count(separator.encode()) >= width - 1 for piece in pieces)
        return b"\n".join(pieces) if whole else line[0]

    return _INNER.sub(rows, data) if width > 1 and b";" in data else data
