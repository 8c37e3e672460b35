"""Numbers as people write them: 1,234.50, 1.234,50 €, (12), 12-, 45%."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from fedpriv.data.table.grid import matches
from fedpriv.data.table.libraries import pa, pc
from fedpriv.data.table.words import fold

AMBIGUOUS = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*"
"""1.234 and 1,234: a little over one, or over a thousand."""

_CODES = "usd|eur|gbp|chf|jpy|cny|inr|cad|aud|brl|sek|nok|dkk|pln|czk"
_UNIT = rf"(?:[a-z]{{0,2}}\$|[€£¥₹₩₽₺₪₫₴₦฿%]|{_CODES}|kr\.?|zł|rs\.?)"
_DRESSED = re.compile(rf"([-+(]?) ?({_UNIT})? ?([-+(]?)([\d.,][\d.,' ]*?(?:e[-+]?\d+)?)(-?) ?({_UNIT})?(\)?)")
_STYLES = {
    "point": re.compile(r"(\d*|[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}|[ ']\d{3})+)(?:\.(\d*))?(e[-+]?\d+)?"),
    "comma": re.compile(r"(\d*|[1-9]\d{0,2}(?:[. ']\d{3})+)(?:,(\d+))?(e[-+]?\d+)?"),
}
_PLAIN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-?\d+,\d+"


@dataclass(frozen=True)
class Number:
    value: float
    unit: str
    """A currency, "%" or ""."""
    style: str | None
    """The decimal mark, where only one makes sense of the text."""


def parse_number(text: str) -> Number | None:
    """A percentage becomes a fraction, as in a spreadsheet. `AMBIGUOUS` texts must be settled first."""
    if not text.isascii():
        if any(letter.isdigit() and not letter.isdecimal() for letter in text):  # 5² is not 52.
            return None
        text = re.sub("[−–]", "-", text)
        text = "".join(str(unicodedata.decimal(letter, letter)) for letter in text)
    found = _DRESSED.fullmatch(fold(text))
    if found is None:
        return None
    outer, before, inner, digits, trailing, after, closing = found.groups("")
    signs = outer + inner + trailing
    if len(signs) > 1 or (signs == "(") != bool(closing):
        return None
    readings = {}
    for style, pattern in _STYLES.items():
        if (parts := pattern.fullmatch(digits)) and (parts[1] or parts[2]):
            whole, fraction, exponent = parts.groups("")
            readings[style] = float(f"{re.sub('[^0-9]', '', whole)}.{fraction}{exponent}")
    if not readings:
        return None
    style, value = next(iter(readings.items()))
    value = (-value if signs in ("-", "(") else value) / (100 if after == "%" else 1)
    return Number(value, before or after, style if len(readings) == 1 else None)


def read_numbers(values: pa.Array) -> np.ndarray:
    """A float64 for each text; NaN where it is no finite number."""
    numbers = np.full(len(values), np.nan)
    plain = matches(values, _PLAIN)
    numbers[plain] = pc.replace_substring(values.filter(plain), ",", ".").cast(pa.float64()).to_numpy()
    for index, number in _dressed(values, ~plain).items():
        numbers[index] = number.value
    numbers[np.isinf(numbers)] = np.nan
    return numbers


def decimal_styles(values: pa.Array) -> set[str]:
    """The decimal marks that some of `values` prove."""
    clear = ~matches(values, AMBIGUOUS)
    plain = matches(values, _PLAIN)
    styles = {number.style for number in _dressed(values, clear & ~plain).values() if number.style}
    for style, mark in (("point", "."), ("comma", ",")):
        if pc.any(pc.match_substring(values.filter(clear & plain), mark)).as_py():
            styles.add(style)
    return styles


def settle_numbers(values: pa.Array, ambiguous: np.ndarray, style: str) -> pa.Array:
    """Rewrite the `ambiguous` values so that they have one reading: the one under `style`."""
    decimal, thousands = (r"\.", ",") if style == "point" else (",", r"\.")
    settled = pc.replace_substring_regex(values, rf"{thousands}(\d{{3}})", r"\1")
    return pc.if_else(ambiguous, pc.replace_substring_regex(settled, rf"{decimal}(\d{{3}})", r".\10"), values)


def units(values: pa.Array) -> dict[str, int]:
    """Each currency or "%" among the values ("" for none, zero aside), and the index of an example."""
    plain = matches(values, _PLAIN)
    found = {number.unit: index for index, number in _dressed(values, ~plain).items()}
    if found and (bare := plain & ~matches(values, "[0.,]+")).any():
        found[""] = int(np.argmax(bare))
    return found


def _dressed(values: pa.Array, among: np.ndarray) -> dict[int, Number]:
    indices = np.flatnonzero(among)
    indices = indices[matches(values.take(indices), r"[^\p{Nd}]{0,6}\p{Nd}[^:/]*")]
    parsed = zip(indices.tolist(), map(parse_number, values.take(indices).to_pylist()), strict=True)
    return {index: number for index, number in parsed if number is not None}
