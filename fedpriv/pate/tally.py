"""Counting the teachers' ballots through a summation, with both of its halves in this process."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fedpriv.secagg.base import Answer, Question, Summation

Ballots = Callable[[np.ndarray, bool], Iterator[tuple[np.ndarray, np.ndarray]]]
"""Teachers, and whether their sum is enough → some of them at a time, with their rows or the sum of those."""


class Tally:
    """The `Exchange` that the summation drives. The `lost` teachers vanish when it is time to vote."""

    def __init__(self, summation: Summation, ballots: Ballots, lost: np.ndarray, context: bytes) -> None:
        self._summation, self._ballots, self._lost, self._context = summation, ballots, lost, context
        self._memory: dict[int, bytes] = {}
        self.voted = self.bytes_up = self.bytes_down = 0

    def count(self, teachers: int) -> np.ndarray:
        """The exact sum of the ballots. It must not leave the server."""
        total = self._summation.collect(np.arange(teachers), self._context, self)
        assert total is not None, "a summation that insists always ends with a sum"
        return total.astype(np.float64)

    def __call__(self, stage: str, teachers: np.ndarray, personal: Mapping[int, bytes]) -> Iterator[Answer]:
        self.bytes_down += sum(map(len, personal.values()))
        if stage == self._summation.training_stage:
            teachers = np.setdiff1d(teachers, self._lost)
            self.voted = len(teachers)
        question = Question(stage, teachers, personal, self._memory, self._context)
        answer = self._summation.answer(question, lambda summed: self._ballots(teachers, summed))
        self.bytes_up += sum(map(len, answer.personal.values()))
        if answer.total is not None:
            self.bytes_up += answer.total.nbytes * len(answer.clients)
        yield answer
