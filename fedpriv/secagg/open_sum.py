"""Sums without cryptography, in one stage. A block of simulated clients answers with its partial sum."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedpriv.core.modular import reduced
from fedpriv.secagg.base import Aggregation, Answer, Exchange, Question, Summation, SumTerms, Vectors


@dataclass(frozen=True)
class OpenSum:
    terms: SumTerms
    vector_stage = "train"
    stages = (vector_stage,)

    def answer(self, question: Question, vectors: Vectors) -> Answer:
        total = self._add(part for _, part in vectors(True))
        return Answer(question.clients, total.astype(np.float32) if self.terms.bits is None else total)

    def collect(self, cohort: np.ndarray, context: bytes, exchange: Exchange) -> np.ndarray | None:
        survivors = []

        def totals() -> Iterable[np.ndarray]:
            for answer in exchange(self.vector_stage, cohort, {}):
                if answer.total is not None:
                    survivors.append(len(answer.clients))
                    yield answer.total

        total = self._add(totals())
        return total if sum(survivors) >= self.terms.min_survivors else None

    def _add(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        bits = self.terms.bits
        total = np.zeros(self.terms.length, np.float64 if bits is None else np.int64)
        for part in parts:
            np.add(total, part, out=total, dtype=total.dtype, casting="unsafe")  # wraps modulo 2^64
        return total if bits is None else reduced(total, bits)


@dataclass(frozen=True, kw_only=True)
class Simulated(Aggregation):
    """Secure aggregation's integers, modular sum and abort rule, without its masks."""

    def summation(self, terms: SumTerms, expected_cohort: int) -> Summation:
        return OpenSum(terms)


@dataclass(frozen=True, kw_only=True)
class Plain(Simulated):
    """Floats in the clear."""

    modular = False
