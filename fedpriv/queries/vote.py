"""PATE's vote (Papernot et al. 2018): each teacher trains on its own data, and labels some public inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpriv.core.randomness import SecretStream
from fedpriv.core.vectors import Arrays, DenseUpdates, Layout
from fedpriv.data.base import ClientBlock, Clients
from fedpriv.federation.query import Computed, ServerState
from fedpriv.mechanisms.trust_models import Streams
from fedpriv.models import tasks
from fedpriv.models.copies import copied
from fedpriv.queries.model_update import ModelUpdate

_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Vote(ModelUpdate):
    """A teacher's vector is its ballot, [inputs × classes]. One that has no data, or fails, abstains."""

    inputs: np.ndarray

    def broadcast(self, state: ServerState) -> Arrays:
        return {**super().broadcast(state), "inputs": self.inputs}

    def blocks(self, sizes: np.ndarray) -> list[np.ndarray]:
        most = max(1, _VALUES_AT_ONCE // (len(self.inputs) * self.context.task.outputs))
        return [
            part for block in super().blocks(sizes) for part in np.split(block, range(most, len(block), most))
        ]

    def compute(
        self, broadcast: Arrays, block: ClientBlock, client_state: Mapping[int, Arrays], streams: Streams
    ) -> Computed:
        own = Streams(streams.public.child("teachers"), streams.secret.child("teachers"))
        trained, device = super().compute(broadcast, block, client_state, own), self.context.device
        start, inputs = torch.tensor(broadcast["weights"], device=device), broadcast["inputs"]
        whole = torch.ones(len(block.clients), len(self.layout.names), device=device)
        ballots = torch.zeros(len(block.clients), len(inputs), self.context.task.outputs)
        teacher = copied(self.context.model)
        for at in np.flatnonzero(
            (block.sizes > 0) & ~np.isin(block.clients, list(trained.failures))
        ).tolist():
            self.layout.write(start + trained.updates.rows(whole, slice(at, at + 1))[0], teacher)
            logits = tasks.predict(teacher, inputs, device).reshape(len(inputs), -1).float()
            # A single output is the logit of the second of two classes.
            votes = (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)
            ballots[at].scatter_(1, votes[:, None], 1.0)
        layout = Layout(("ballot",), (tuple(ballots.shape[1:]),))
        return Computed(
            DenseUpdates(ballots.flatten(1), layout), losses=trained.losses, failures=trained.failures
        )

    def apply(self, state: ServerState, estimate: Tensor, number: int) -> tuple[ServerState, dict[str, Any]]:
        """The estimate has a 1 for each input that was answered, at its label."""
        answered, labels = estimate.view(len(self.inputs), -1).nonzero().T
        return {"answered": answered, "labels": labels}, {"answered": len(labels), "student_trained": False}


@dataclass(frozen=True)
class PooledTeachers:
    """Teachers as clients, each with the data of the users who were sent to it."""

    users: Clients
    order: np.ndarray
    offsets: np.ndarray
    """Teacher t has the users `order[offsets[t] : offsets[t + 1]]`."""
    held: np.ndarray
    """Each teacher's number of examples."""

    @classmethod
    def draw(cls, users: Clients, teachers: int, stream: SecretStream) -> "PooledTeachers":
        """One fair draw for each user. Evening out the sizes would make one user's place depend on the others."""
        assignment = stream.generator().integers(teachers, size=users.population)
        order = np.argsort(assignment, kind="stable")
        offsets = np.searchsorted(assignment[order], np.arange(teachers + 1))
        return cls(
            users, order, offsets, np.diff(np.concatenate([[0], np.cumsum(users.sizes(order))])[offsets])
        )

    @property
    def population(self) -> int:
        return len(self.held)

    @property
    def examples(self) -> int:
        return self.users.examples

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return self.held[clients]

    def block(self, clients: np.ndarray) -> ClientBlock:
        block = self.users.block(
            np.concatenate([self.order[self.offsets[t] : self.offsets[t + 1]] for t in clients])
        )
        return ClientBlock(clients, self.held[clients], block.rows, block.x, block.y)

    def fingerprint(self) -> str:
        return self.users.fingerprint()
