"""Finds how a text table is separated and quoted, and has Arrow parse it."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.data.base import RULES
from fedpriv.data.files import guess_caveat
from fedpriv.data.tabular import limits, terminators
from fedpriv.data.tabular.grid import Column, Grid, matches
from fedpriv.data.tabular.libraries import clevercsv, pa, pa_csv
from fedpriv.data.tabular.words import listed

SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
_USUAL = "\t;|,"
_SNIFFED_BYTES = 1 << 16
_SAMPLE_BYTES = 1 << 20
_SAMPLE_ROWS = 200
_BLOCK_BYTES = 1 << 24
_MOST_RAGGED = 100_000
_OPEN_QUOTE = guess_caveat(
    "Whether a quotation mark that closes on a later line encloses a cell",
    "set data.quotes=false if the marks are all text, or else enclose such cells and double the marks inside",
)


def parse_delimited(
    data: bytes,
    name: str,
    separator: str | None = None,
    semicolons: bool = True,
    quotes: bool = True,
    rules: int = RULES,
) -> Grid:
    """`data` is UTF-8. Only CR and LF end a line. With `semicolons`, one may close each row."""
    if hint := re.match(rb'"?sep=([ -~\t])"?[,;\t]*(\r\n?|\n)', data, re.IGNORECASE):
        separator, data = separator or hint[1].decode(), data[hint.end() :]
    require(bool(data) and not data.isspace(), f"{name} is empty: export the table again.")
    require(
        not re.match(rb'\s*(\[?\s*\{\s*"|<(\?xml|!doctype|html|table))', data, re.IGNORECASE),
        f"{name} holds JSON or markup, not a table: save it as CSV, Parquet or xlsx.",
    )
    lines = max(data.count(b"\n"), data.count(b"\r"))
    limits.check_shape(name, lines, 1)
    bare = (
        terminators.without_semicolons(data) if semicolons and terminators.ends_in_semicolons(data) else None
    )
    separator = SEPARATORS.get(separator, separator) if separator else _find_separator(bare or data)
    notes = []
    if bare and separator != ";":
        data = terminators.one_row_a_line(bare, separator, _usual_width(bare, separator, quoted=True)[0])
        notes.append(f"{name}: its rows end in a semicolon, which is no part of the last cell.")
    if separator == " ":
        data = _single_spaced(data)
    quoted = quotes and b'"' in data and _quotes_enclose_cells(data, name, separator)
    strays, doubtful = quotes and b'"' in data and not quoted, False
    if rules == 1:
        if quoted and separator != " " and f'{separator} "'.encode() in data:
            data = re.sub(rb'( *)("(?:[^"]|"")*")', rb"\2", data)
    elif strays or (quoted and b' "' in data):
        data, doubtful = _requoted(data, separator, well_formed=quoted)
        quoted = True
    width = _usual_width(data, separator, quoted)[0]
    limits.check_shape(name, lines, width)
    columns, rows, odd = _parse(data, name, separator, quoted, width)
    if strays:
        notes.append(f"{name}: quotation marks that do not enclose cells were read as text.")
    ragged = {row: len(cells) for row, cells in odd.items() if len(cells) < width or any(cells[width:])}
    if padded := [row for row, cells in odd.items() if row not in ragged and any(cells)]:
        notes.append(f"Check {name}, row {listed(padded, 5)}: extra empty cells at the end were ignored.")
    return Grid(columns, rows, ragged, separator, tuple(notes), (_OPEN_QUOTE,) * doubtful)


def _requoted(data: bytes, separator: str, well_formed: bool) -> tuple[bytes, bool]:
    """Each cell that opens with a quotation mark, as Arrow needs it: a mark that does not enclose it is text.

    Unless the file is `well_formed`, a cell spans lines only between tabs, and if it holds none. The flag says
    whether that left a mark as text which would otherwise have enclosed several lines.
    """
    mark = f"\\x{ord(separator):02x}"
    ends, spaces = f"{mark}\\r\\n", "" if separator == " " else " *+"

    def enclosed(without: str) -> str:
        return f'"(?:[^"{without}]++|"")*+"{spaces}(?![^{ends}])'

    opening, anything = f"(?<![^{ends}]){spaces}", enclosed("")
    if well_formed:
        return re.sub(f"{opening}({anything})".encode(), rb"\1", data), False
    kept = "|".join(map(enclosed, ["\\r\\n", *[mark] * (separator == "\t")]))
    doubtful = False

    def rewritten(cell: re.Match[bytes]) -> bytes:
        nonlocal doubtful
        doubtful |= cell[2] is not None
        return cell[1] or b'"' + cell[3].replace(b'"', b'""') + b'"'

    pattern = f'{opening}(?:({kept})|(?=({anything})?)("[^{ends}]*))'
    return re.sub(pattern.encode(), rewritten, data), doubtful


def _single_spaced(data: bytes) -> bytes:
    return re.sub(rb"(?m)^ | (?=\r?$)", b"", re.sub(rb"[ \t]+", b" ", data))


def _reader(text: str, separator: str, quoted: bool, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _usual_width(data: bytes, separator: str, quoted: bool) -> tuple[int, float]:
    """The commonest count of cells in the first rows, and the share of those rows that have it."""
    widths: list[int] = []
    with suppress(csv.Error):  # A very long cell ends the sample.
        rows = _reader(data[:_SAMPLE_BYTES].decode(errors="ignore"), separator, quoted)
        widths.extend(len(row) for row in itertools.islice(filter(any, rows), _SAMPLE_ROWS))
    if not widths:
        return data[:_SAMPLE_BYTES].split(b"\n")[0].count(separator.encode()) + 1, 0.0
    counts = Counter(widths)
    width = max(counts, key=lambda w: (counts[w] * min(w, 3), w))  # Titles may outnumber a few rows.
    return width, counts[width] / len(widths)


def _find_separator(data: bytes) -> str:
    """Spaces come last, and only between numbers: CleverCSV would split a column of sentences at them."""
    sample = data[:_SAMPLE_BYTES]
    lines = b"\n".join(sample.splitlines()[:_SAMPLE_ROWS])[:_SNIFFED_BYTES]
    dialect = clevercsv.Sniffer().sniff(lines.decode(errors="ignore"), list(_USUAL))
    separator = dialect.delimiter if dialect and dialect.delimiter else ","
    width, share = _usual_width(data, separator, quoted=True)
    if (width == 1 or share < 0.5) and re.search(rb"\d +[-\d]", sample):
        width, share = _usual_width(_single_spaced(sample), " ", quoted=True)
        if width > 1 and share > 0.9:
            return " "
    return separator


def _quotes_enclose_cells(data: bytes, name: str, separator: str) -> bool:
    """False where some quotes are just text. Arrow would let a stray one swallow the rows after it."""
    mark = f"\\x{ord(separator):02x}"
    whole = pa.array([data], pa.large_binary())

    def well_formed(inside: str) -> bool:
        cell = f'(?: *"(?:[^"{inside}]|"")*" *| *[^" {mark}\\r\\n][^{mark}\\r\\n]*| *)'
        return bool(matches(whole, f"{cell}(?:[{mark}\\r\\n]{cell})*")[0])

    if well_formed("\\r\\n"):
        return True
    lines = [line for line in data.splitlines() if line.strip()]
    counts = {line.count(separator.encode()) for line in lines}
    even = len(counts) == 1 and counts != {0}
    if not even and well_formed(""):
        return True
    opening = re.compile(f'(?:^|{mark}) *"'.encode())
    if separator == "\t" or (even and sum(bool(opening.search(line)) for line in lines) <= len(lines) / 2):
        return False
    row = 1
    with suppress(csv.Error):
        for _ in _reader(data.decode(), separator, quoted=True, strict=True):
            row += 1
    raise InputError(
        f"{name}, row {row}: a quotation mark opens a cell and does not close it. "
        'Close it, and double any quotation mark inside the cell ("").'
    )


def _parse(
    data: bytes, name: str, separator: str, quoted: bool, width: int
) -> tuple[list[Column], np.ndarray, dict[int, list[str]]]:
    """The columns, the row numbers, and the cells of each row that does not have `width` of them."""
    odd: dict[int, str] = {}

    def set_aside(row: pa_csv.InvalidRow) -> str:
        odd[row.number] = row.text
        return "skip" if len(odd) <= _MOST_RAGGED else "error"

    names = [str(index) for index in range(width)]
    try:
        table = pa_csv.read_csv(
            pa.BufferReader(data if data.endswith((b"\n", b"\r")) else data + b"\n"),
            pa_csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pa_csv.ParseOptions(
                delimiter=separator,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        extra = {row: next(_reader(text, separator, quoted), []) for row, text in odd.items()}
    except (pa.ArrowInvalid, csv.Error):
        cause = f"row {min(odd)} and many others do not have {width} cells" if odd else "a row is too long"
        raise InputError(f"{name}: {cause}. Check the file, or set data.separator.") from None
    rows = np.arange(1, table.num_rows + len(odd) + 1)
    order = np.argsort(np.concatenate([np.delete(rows, np.array(list(odd), dtype=int) - 1), list(odd)]))
    columns, chunks = [], table.columns
    del table
    for index in range(width):
        column = Column.of(chunks.pop(0))
        if extra:
            cells = [row[index] if index < len(row) else "" for row in extra.values()]
            column = Column.join([column, Column.of(cells)]).take(order)
        columns.append(column)
    return columns, rows, extra
