"""The real protocol as a summation: its four stages, driven over any transport."""

import contextlib
from dataclasses import dataclass

import numpy as np

from fedpriv.core.errors import RunError
from fedpriv.core.modular import reduced
from fedpriv.secagg import protocol
from fedpriv.secagg.base import Aggregation, Answer, Exchange, Question, Summation, SumTerms, Vectors


@dataclass(frozen=True)
class MaskedSum:
    terms: SumTerms
    policy: protocol.ClientLimits
    vector_stage = "masked"
    stages = protocol.STAGES

    @property
    def bits(self) -> int:
        assert self.terms.bits is not None
        return self.terms.bits

    def answer(self, question: Question, vectors: Vectors) -> Answer:
        stage, memory = question.stage, question.memory
        replies: dict[int, bytes] = {}

        def respond(client: int, vector: np.ndarray | None = None) -> None:
            state = None if stage == protocol.STAGES[0] else memory.get(client)
            with contextlib.suppress(protocol.Rejected):  # a client who refuses is a dropout
                replies[client], memory[client] = protocol.respond(
                    client,
                    stage,
                    question.personal.get(client, b""),
                    state,
                    policy=self.policy,
                    context=question.context,
                    bits=self.bits,
                    vector=vector,
                )

        if stage == self.vector_stage:
            for some, rows in vectors(False):
                for client, row in zip(some.tolist(), rows, strict=True):
                    respond(client, row.astype(np.int64))
        else:
            for client in question.clients.tolist():
                respond(client)
        return Answer(np.array(list(replies), np.int64), personal=replies)

    def collect(self, cohort: np.ndarray, context: bytes, exchange: Exchange) -> np.ndarray | None:
        while len(cohort):
            total, present = self._attempt(cohort, context, exchange)
            if total is not None or not self.terms.insist:
                return total
            if len(present) == len(cohort):
                raise RunError(
                    "Secure aggregation failed although every client answered: one sent bad shares."
                )
            cohort = present
        return None if self.terms.min_survivors else reduced(np.zeros(self.terms.length, np.int64), self.bits)

    def _attempt(
        self, cohort: np.ndarray, context: bytes, exchange: Exchange
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """The sum, or `None` after an abort; and who answered the last stage that ran."""
        present: list[int] = []
        try:
            server = protocol.Server(
                cohort.tolist(),
                graph=protocol.derive_graph(len(cohort), self.policy.dropout, self.policy.collusion),
                dimension=self.terms.length,
                bits=self.bits,
                min_survivors=self.policy.min_survivors,
                context=context,
            )
            while server.stage is not None:
                messages = server.outgoing()
                present = [
                    client
                    for answer in exchange(server.stage, np.array(sorted(messages), np.int64), messages)
                    for client, reply in answer.personal.items()
                    if server.receive(client, reply)
                ]
                server.advance()
            total = reduced(server.total(), self.bits)
        except protocol.Aborted:
            total = None
        return total, np.array(sorted(present), np.int64)


@dataclass(frozen=True, kw_only=True)
class Masked(Aggregation):
    masked = True

    def summation(self, terms: SumTerms, expected_cohort: int) -> Summation:
        assert self.dropout is not None
        protocol.derive_graph(
            expected_cohort, self.dropout, self.collusion
        )  # refuses what no graph tolerates
        fewest = max(terms.min_survivors, terms.min_masked)
        policy = protocol.ClientLimits(
            min_cohort=fewest, min_survivors=fewest, dropout=self.dropout, collusion=self.collusion
        )
        return MaskedSum(terms, policy)
