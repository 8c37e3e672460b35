"""The teachers: whose data each one gets, their training, and their ballots."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import Layout
from fedpriv.data.base import ClientBlock
from fedpriv.engines.select import make_trainer
from fedpriv.models import tasks
from fedpriv.runs.workload import Workload

ABSTAINS = -1
_VALUES_AT_ONCE = 2**22


def assign(population: int, teachers: int | None, stream: SecretStream) -> np.ndarray:
    """The teacher of each user: their own, or one fair draw each.

    Teachers come out uneven in size. Evening them out would make one user's place depend on the others.
    """
    return (
        np.arange(population) if teachers is None else stream.generator().integers(teachers, size=population)
    )


class Teachers:
    """Each trains from the same first weights on its own users' data, and votes. One without data abstains."""

    def __init__(
        self,
        workload: Workload,
        training: LocalTraining,
        assignment: np.ndarray,
        count: int,
        queries: np.ndarray,
        public: PublicStream,
        secret: SecretStream,
    ) -> None:
        self._workload, self._queries, self._streams = workload, queries, (public, secret)
        self._classes, self._model = workload.data.task.outputs, copy.deepcopy(workload.model)
        self._layout = Layout.of(self._model)
        self._start = self._layout.read(self._model).to(workload.device)
        self._trainer = make_trainer(
            workload.model, workload.loss, training, example=workload.example, device=workload.device
        )
        self._users = np.argsort(assignment, kind="stable")
        self._offsets = np.searchsorted(assignment[self._users], np.arange(count + 1))
        held = np.concatenate([[0], np.cumsum(workload.data.clients.sizes(self._users))])
        self._sizes = np.diff(held[self._offsets])
        self.description = f"in this process, on {workload.device}; {self._trainer.description}"
        self.failures: dict[int, str] = {}
        """A diagnostic: those whose training raised. They abstain."""

    def ballots(
        self, teachers: np.ndarray, summed: bool, advance: Callable[[int], None] = lambda done: None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some teachers, and a row of zeros and ones for each, [queries × classes]; or the sum of those rows."""
        for some, votes in self._votes(teachers):
            rows = (votes[:, :, None] == np.arange(self._classes)).reshape(len(some), -1)
            yield some, rows.sum(0) if summed else rows.astype(np.int64)
            advance(len(some))

    def _votes(self, teachers: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        length = max(self._layout.dimension, len(self._queries) * self._classes)
        step = max(1, _VALUES_AT_ONCE // length)
        empty, taught = teachers[self._sizes[teachers] == 0], teachers[self._sizes[teachers] > 0]
        for first in range(0, len(empty), step):
            some = empty[first : first + step]
            yield some, np.full((len(some), len(self._queries)), ABSTAINS)
        for positions in self._trainer.blocks(self._sizes[taught]) if len(taught) else ():
            block = self._pooled(taught[positions])
            trained = self._trainer.train(self._start, block, *self._streams)
            self.failures |= trained.failures
            whole = torch.ones(len(block.clients), len(self._layout.names), device=self._start.device)
            for first in range(0, len(block.clients), step):
                part = slice(first, first + step)
                votes = np.stack([self._vote(self._start + row) for row in trained.updates.rows(whole, part)])
                votes[np.isin(block.clients[part], list(trained.failures))] = ABSTAINS
                yield block.clients[part], votes

    def _pooled(self, teachers: np.ndarray) -> ClientBlock:
        """A block in which each of these teachers is one client."""
        users = np.concatenate([self._users[self._offsets[t] : self._offsets[t + 1]] for t in teachers])
        block = self._workload.data.clients.block(users)
        return ClientBlock(teachers, self._sizes[teachers], block.rows, block.x, block.y)

    def _vote(self, weights: Tensor) -> np.ndarray:
        self._layout.write(weights, self._model)
        outputs = tasks.predict(self._model, self._queries, self._workload.device)
        logits = outputs.reshape(len(outputs), -1).float().numpy()
        # A single output is the logit of the second of two classes.
        return (logits[:, 0] > 0).astype(np.int64) if logits.shape[1] == 1 else logits.argmax(1)
