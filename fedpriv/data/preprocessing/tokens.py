"""Text as rows of token ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise, repeat
from typing import Any, Literal

import numpy as np
import regex

from fedpriv.core.task import NO_TARGET, PADDING
from fedpriv.data.files import check_size
from fedpriv.data.preprocessing.hashing import bucket

TokenUnit = Literal["character", "word", "any_script"]

RESERVED = ("<padding>", "<unknown>", "<start>")
UNKNOWN, START = 1, 2
_WORD = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_IDEOGRAPH = r"[\p{Han}\p{Yi}]"
_UNSPACED = r"[\p{Hiragana}\p{Katakana}\u30fc\uff70\p{Line_Break=Complex_Context}]"
"""Kana, Thai, Lao, Khmer, Burmese and the like: scripts without spaces, whose characters are sounds."""
_LETTER = rf"[\w--{_IDEOGRAPH}--{_UNSPACED}]"
_PIECE = regex.compile(rf"({_UNSPACED}+)|({_LETTER}+(?:'{_LETTER}+)*|\S\p{{M}}*)", regex.V1)
_CHARACTER = regex.compile(r".\p{M}*")
_SENTENCE = regex.compile(rf"[{_IDEOGRAPH}{_UNSPACED}]{{6}}", regex.V1)
_MANY_UNKNOWN = 0.3


def split(text: str, unit: TokenUnit) -> Sequence[str]:
    """Characters keep their case. Words are lower-cased, and each punctuation mark is one.

    `any_script` gives words, with their combining marks, where a script has spaces. Where it has none, it gives
    each ideograph, and each overlapping pair of other characters.
    """
    text = unicodedata.normalize("NFC", text)
    if unit == "character":
        return text
    text = text.lower().replace("’", "'")
    if unit == "word" or text.isascii():
        return _WORD.findall(text)
    tokens: list[str] = []
    for run, word in _PIECE.findall(text):
        pairs = run and [first + second for first, second in pairwise(_CHARACTER.findall(run))]
        tokens += pairs or [run or word]
    return tokens


def doubts(texts: Sequence[str], ids: np.ndarray, unit: TokenUnit) -> list[str]:
    """For the terminal: signs that `ids`, the encoded texts, keep little of them."""
    unknown = int(np.count_nonzero(ids == UNKNOWN))
    share, notes = unknown / max(1, unknown + int(np.count_nonzero(ids > START))), []
    if share > _MANY_UNKNOWN:
        notes.append(
            f"Check the vocabulary: {share:.0%} of the tokens are unknown to it, and all look alike to the model. "
            "Train with a larger data.vocabulary_size, other data.tokens, or a data.schema that suits these texts."
        )
    if unit == "word" and sum(bool(_SENTENCE.search(text, 0, 200)) for text in texts) > len(texts) / 4:
        notes.append(
            "Check the tokens: these texts have no spaces, so `word` takes whole phrases for words. Train with "
            "data.tokens=auto or character, or with `tokens: any_script` in the schema."
        )
    return notes


def commonest(texts: Iterable[str], unit: TokenUnit, size: int) -> tuple[str, ...]:
    """In alphabetical order, which says nothing more about how often each occurs."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(split(text, unit))
    return tuple(sorted(sorted(counts, key=lambda token: (-counts[token], token))[:size]))


class VocabularyEncoder:
    def __init__(
        self,
        vocabulary: Sequence[str],
        unit: TokenUnit,
        length: int,
        buckets: int = 1,
        kept: Sequence[int] = (),
    ) -> None:
        """The tokens whose hash, among `buckets`, is one of `kept` have the ids after those of `vocabulary`."""
        self._buckets = buckets
        self._kept = {number: index for index, number in enumerate(kept, len(RESERVED) + len(vocabulary))}
        self._ids = {token: index for index, token in enumerate(vocabulary, len(RESERVED))}
        self._unit: TokenUnit = unit
        self._length = length

    def beginnings(self, texts: Sequence[str]) -> np.ndarray:
        """A row for each text: its first tokens."""
        rows = (self._encode(split(text, self._unit)[: self._length]) for text in texts)
        return padded(rows, len(texts), self._length)

    def prompts(self, texts: Sequence[str]) -> np.ndarray:
        """A row for each text: its last tokens, from which a model predicts the next."""
        marked = ([START, *self._encode(split(text, self._unit))] for text in texts)
        return padded((ids[-self._length :] for ids in marked), len(texts), self._length)

    def windows(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Inputs, next-token targets, and the text that each row was cut from.

        Every known token is a target exactly once. An unknown one is not scored: guessing it helps nobody.
        """
        encoded = [np.array(self._encode(split(text, self._unit)), np.int32) for text in texts]
        counts = np.array([-(-len(ids) // self._length) for ids in encoded], np.int64)
        check_size(2 * 8 * int(counts.sum()) * self._length)
        x, y = (np.full(counts.sum() * self._length, fill, np.int64) for fill in (PADDING, NO_TARGET))
        for ids, start in zip(encoded, (np.cumsum(counts) - counts) * self._length, strict=True):
            if len(ids):
                x[start] = START
                x[start + 1 : start + len(ids)] = ids[:-1]
                y[start : start + len(ids)] = ids
        y[y == UNKNOWN] = NO_TARGET
        origins = np.repeat(np.arange(len(texts)), counts)
        return x.reshape(-1, self._length), y.reshape(-1, self._length), origins

    def _encode(self, tokens: Sequence[str]) -> list[int]:
        if self._kept:
            for token in set(tokens).difference(self._ids):
                self._ids[token] = self._kept.get(bucket(token, self._buckets), UNKNOWN)
        return list(map(self._ids.get, tokens, repeat(UNKNOWN)))


def padded(rows: Iterable[Any], count: int, length: int, fill: int = PADDING) -> np.ndarray:
    """int64 [count, length], filled out on the right."""
    check_size(8 * count * length)
    filled = np.full((count, length), fill, np.int64)
    for row, ids in zip(filled, rows, strict=True):
        row[: len(ids)] = ids
    return filled
