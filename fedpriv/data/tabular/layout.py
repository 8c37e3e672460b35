"""Tells a file's header and data from the titles, units, blank rows and totals around them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from fedpriv.core.errors import InputError, require
from fedpriv.data.tabular.grid import Grid, flags, matches
from fedpriv.data.tabular.libraries import pc
from fedpriv.data.tabular.words import MISSING, NO_NUMBER, TOTAL, column_key, counted, fold, listed, shown

_SUMMARY = re.compile(r"(sum|average|mean|median|count):?")
"""May also be a category, so only a row with gaps is taken for a summary."""
_NUMERIC = re.compile(r"[^\w]{0,3}\d[\d\s.,'/:+-]*(e[+-]?\d+)?[^\w]{0,3}")
_OPENING = rf"(?i)[(\[].*|{TOTAL.pattern}|{_SUMMARY.pattern}"
_HEAD_ROWS = 60
_FOOT_ROWS = 20


@dataclass(frozen=True)
class RowLayout:
    header: list[str] | None
    data: np.ndarray
    """Indices into the grid's rows."""
    notes: list[str]


def find_layout(
    grid: Grid, name: str, header: bool | None, expected: Collection[str], names: Sequence[str], by_row: bool
) -> RowLayout:
    """`expected` are keys that the header should hold; `names` are those given for a file without one.

    With `by_row`, each row below the header is judged by itself, whatever its place and its neighbours.
    """
    filled = np.zeros(len(grid.rows), dtype=np.int32)
    for column in grid.columns:
        filled += column.filled()
    rows = np.flatnonzero(filled)
    require(len(rows) > 0, f"{name} is empty: export the table again.")
    dropped = {"blank": np.flatnonzero(filled[: rows[-1]] == 0)}

    head = [[fold(cell) for cell in grid.row(index)] for index in rows[:_HEAD_ROWS]]
    whole = [int(grid.rows[index]) not in grid.ragged for index in rows[:_HEAD_ROWS]]
    start, has_header = _find_start(head, whole, header, expected, names)
    titles, first = (grid.row(rows[start]) if has_header else None), rows[start]
    above = np.arange(len(rows)) < start
    if by_row and not has_header:
        above[:start] = np.logical_not(whole[:start])
    dropped["above the table"], rows = rows[above], rows[~above][has_header:]
    if titles is not None:
        _check_header_width(grid, name, first, rows)
        if not by_row and len(rows) and _is_units(head[start + 1 :]):
            dropped["units under the header"], rows = rows[:1], rows[1:]
        repeats = _repeats(grid, titles, rows)
        dropped["the header again"], rows = rows[repeats], rows[~repeats]
    if by_row:
        width = len(grid.columns) if titles is None else sum(map(bool, titles))
        aside = _asides(grid, filled, width)[rows]
        dropped["totals, units or remarks"], rows = rows[aside], rows[~aside]
    else:
        end = len(rows)
        while end > max(1, len(rows) - _FOOT_ROWS) and _is_footer(grid, rows[end - 1], filled):
            end -= 1
        dropped["totals or remarks below the table"], rows = rows[end:], rows[:end]
    require(len(rows) > 0, f"{name} has a header but no rows of data: export the table again.")
    _check_row_widths(grid, name, rows)
    notes = [
        f"{name}: dropped {counted(len(found), 'row')}, {why} (row {listed(grid.rows[found].tolist(), 5)})."
        for why, found in dropped.items()
        if len(found)
    ]
    return RowLayout(titles, rows, notes)


def _absent(cell: str) -> bool:
    return cell in MISSING or cell in NO_NUMBER


def _numeric_columns(rows: list[list[str]]) -> list[int]:
    present = [[cell for cell in column if not _absent(cell)] for column in zip(*rows, strict=True)]
    return [i for i, cells in enumerate(present) if sum(map(_is_number, cells)) > 0.7 * len(cells)]


def _is_number(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None


def _is_data(row: list[str], below: list[list[str]]) -> bool | None:
    """Whether `row` is like the rows below it; `None` if nothing shows either way."""
    if row == [str(index) for index in range(len(row))] and len(row) > 2:
        return False
    cells = [row[index] for index in _numeric_columns(below or [row]) if not _absent(row[index])]
    if cells:
        return sum(map(_is_number, cells)) > len(cells) / 2
    recurring = any(
        cell and cell == other[i] for other in below if other != row for i, cell in enumerate(row)
    )
    return True if recurring else None


def _find_start(
    head: list[list[str]],
    whole: list[bool],
    header: bool | None,
    expected: Collection[str],
    names: Sequence[str],
) -> tuple[int, bool]:
    """The first row of the table, and whether it is a header."""
    filled = [sum(map(bool, row)) for row in head]
    usual = float(np.median([count for count, fits in zip(filled, whole, strict=True) if fits] or filled))
    start = next((i for i, count in enumerate(filled) if whole[i] and count > usual / 2), 0)
    if header is not False:
        wanted = set(names or expected)
        found = [len(wanted & set(map(column_key, row))) for row in head]
        best = max(range(len(head)), key=lambda i: (found[i], filled[i] > usual / 2, -i))
        named = found[best] > len(names) / 2 and filled[best] > usual / 2
        if named and (best <= start or not _is_data(head[best], head[best + 1 :])):
            return best, True
        if (
            start
            and filled[start - 1] > max(2, usual / 2)
            and _is_data(head[start - 1], head[start:]) is False
        ):
            return start - 1, True  # A header of the wrong width is no title.
    if header is None:
        is_data = _is_data(head[start], head[start + 1 :])
        header = not names if is_data is None else not is_data
    while not header and start and (whole[start - 1] or filled[start - 1] > 2):
        if not _is_data(head[start - 1], head[start:]):
            break
        start -= 1  # A sparse or broken first row is data, not a title.
    return start, header


def _is_units(rows: list[list[str]]) -> bool:
    if len(rows) < 3:
        return False
    cells = [rows[0][index] for index in _numeric_columns(rows[1:]) if not _absent(rows[0][index])]
    bracketed = any(cell[0] + cell[-1] in ("()", "[]") for cell in cells)
    return (len(cells) > 1 or bracketed) and not any(map(_is_number, cells))


def _repeats(grid: Grid, titles: list[str], rows: np.ndarray) -> np.ndarray:
    same = np.ones(len(rows), dtype=bool)
    for column, title in zip(grid.columns, titles, strict=True):
        if same.any():
            texts = pc.utf8_lower(pc.utf8_ltrim(column.values, "\ufeff"))
            same &= flags(pc.equal(texts, title.lower()))[column.codes[rows]]
    return same


def _asides(grid: Grid, filled: np.ndarray, width: int) -> np.ndarray:
    """A mask of the rows whose own cells show that they are totals, units or remarks."""
    ragged = np.isin(grid.rows, list(grid.ragged))
    suspect = ((filled == 1) & (width > 2)) | ragged
    unseen = np.ones(len(filled), bool)
    for column in grid.columns:
        if (first := unseen & column.filled()).any():
            suspect |= first & matches(column.values, _OPENING)[column.codes]
            unseen &= ~first
    aside = np.zeros(len(filled), bool)
    for index in np.flatnonzero(suspect & (filled > 0)).tolist():
        aside[index] = _is_aside([fold(cell) for cell in grid.row(index) if cell], width, ragged[index])
    return aside


def _is_aside(cells: list[str], width: int, ragged: bool) -> bool:
    """`cells` are those of a row that are not empty."""
    if _is_number(first := cells[0]) or _absent(first):
        return False
    if TOTAL.fullmatch(first):
        return len(cells) < width or all(map(_is_number, cells[1:]))
    if all(cell[:1] + cell[-1:] in ("()", "[]") for cell in cells) and width > 1:
        return True
    if len(cells) <= width / 2 and (ragged or _SUMMARY.fullmatch(first)):
        return True
    return len(cells) == 1 and width > 2 and " " in first


def _is_footer(grid: Grid, index: int, filled: np.ndarray) -> bool:
    cells = grid.row(index)
    place = next(i for i, cell in enumerate(cells) if cell)
    first, column = fold(cells[place]), grid.columns[place]
    if _is_number(first) or _absent(first) or np.count_nonzero(column.codes == column.codes[index]) > 2:
        return False
    if TOTAL.fullmatch(first) or (_SUMMARY.fullmatch(first) and filled[index] < filled[index - 1]):
        return True
    apart = int(grid.rows[index]) in grid.ragged or filled[index - 1] == 0
    return bool(
        (filled[index] == 1 and len(cells) > 2 and " " in first)
        or (apart and filled[index] <= len(cells) / 2)
    )


def _check_header_width(grid: Grid, name: str, header: int, rows: np.ndarray) -> None:
    count = grid.ragged.get(int(grid.rows[header]))
    if count is not None:
        width = len(grid.columns)
        require(
            count < width and not any(column.filled()[rows].any() for column in grid.columns[count:]),
            f"{name}: the header in row {grid.rows[header]} has {count} names but the rows have {width} "
            "cells. "
            "Name every column (R leaves out that of the row names), and quote numbers with a decimal comma.",
        )


def _check_row_widths(grid: Grid, name: str, rows: np.ndarray) -> None:
    if not grid.ragged:
        return
    used = max(i for i, column in enumerate(grid.columns) if column.filled()[rows].any()) + 1
    wrong = [row for row, count in grid.ragged.items() if not used <= count <= len(grid.columns)]
    broken = rows[np.isin(grid.rows[rows], wrong)]
    if len(broken):
        row = int(grid.rows[broken[0]])
        raise InputError(
            f"{name}, row {row} has {counted(grid.ragged[row], 'cell')} where the others have "
            f"{len(grid.columns)} ({counted(len(broken), 'such row')} in all): complete or remove it, "
            f"and put quotes around any cell that holds {shown(grid.separator or '')}."
        )
