"""The client step: train, encode, clip, add local noise, answer. Every runtime and every device runs this."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.accounting.events import Event
from fedpriv.core.randomness import SecretStream
from fedpriv.data.base import Clients
from fedpriv.engines.select import make_trainer
from fedpriv.federation.messages import Diagnostics, Reply, Request
from fedpriv.models.base import Loss
from fedpriv.planning.plan import Plan


@dataclass(frozen=True)
class ClientJob:
    """All that it takes to play some clients."""

    plan: Plan
    model: nn.Module
    loss: Loss
    clients: Clients
    example: tuple[np.ndarray, np.ndarray]
    """A small batch of the right shapes, on which to choose a training engine."""
    secret: SecretStream
    device: torch.device


class ClientStep:
    def __init__(self, job: ClientJob) -> None:
        self._job = job
        self.trainer = make_trainer(
            job.model,
            job.loss,
            job.plan.settings.train,
            example=job.example,
            device=job.device,
            dpsgd=job.plan.dpsgd,
        )

    def handle(self, request: Request, memory: MutableMapping[int, bytes]) -> Reply:
        """`memory` is what each client keeps between the stages of a round."""
        plan, work = self._job.plan, _Work()
        question = request.question(memory, plan.context(request.round))
        answer = plan.summation.answer(question, lambda summed: self._vectors(request, summed, work))
        return Reply(answer, work.events, work.diagnostics())

    def _vectors(
        self, request: Request, summed: bool, work: "_Work"
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        job = self._job
        streams = job.plan.streams(job.secret, request.round)
        weights = torch.tensor(request.weights, device=job.device)
        sizes = job.clients.sizes(request.clients)

        def one_block(positions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            """Its updates are freed before the next block trains."""
            clients = request.clients[positions]
            trained = self.trainer.train(weights, job.clients.block(clients), streams.public, streams.secret)
            work.drew("record", trained.event)
            work.norms.append(trained.updates.squared_norms().sum(1).sqrt())
            work.losses.append(trained.losses)
            work.failures.update(trained.failures)
            influence = job.plan.influence(clients, sizes[positions])
            for sent in job.plan.mechanism.send(
                trained.updates, clients, request.state, streams, summed, influence
            ):
                work.drew("user", sent.event)
                yield sent.clients, sent.values

        for positions in self.trainer.blocks(sizes):
            yield from one_block(positions)


class _Work:
    """What came to light while one request was served."""

    def __init__(self) -> None:
        self.events: dict[str, Event] = {}
        self.norms: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.failures: dict[int, str] = {}

    def drew(self, account: str, event: Event | None) -> None:
        if event is not None and self.events.setdefault(account, event) != event:
            raise AssertionError(f"Clients of one request drew different noise: {event}.")

    def diagnostics(self) -> Diagnostics | None:
        if not self.norms:
            return None
        norms, losses = (torch.cat(parts).cpu().numpy() for parts in (self.norms, self.losses))
        return Diagnostics(norms, losses, self.failures)
