"""Training as a query. With local SGD, clipping and Gaussian noise this is DP-FedAvg (McMahan et al. 2018)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedpriv.core.errors import RunError
from fedpriv.core.task import TaskSpec
from fedpriv.core.vectors import Arrays, Layout
from fedpriv.data.base import ClientBlock
from fedpriv.engines.base import Trainer
from fedpriv.engines.select import make_trainer
from fedpriv.federation.query import Computed, Query, ServerState
from fedpriv.mechanisms.trust_models import Streams
from fedpriv.queries.base import QueryContext, QuerySpec


@dataclass(frozen=True)
class Training(QuerySpec):
    trains = runs_dpsgd = True

    def layout(self, model: Layout, task: TaskSpec) -> Layout:
        return model

    def build(self, context: QueryContext) -> Query:
        return ModelUpdate(context)


@dataclass(frozen=True)
class ModelUpdate(Query):
    """Clients run the client algorithm from the global weights. The server optimiser applies their mean change."""

    context: QueryContext

    @cached_property
    def trainer(self) -> Trainer:
        """Made where it first trains."""
        c = self.context
        return make_trainer(c.model, c.loss, c.train, example=c.example, device=c.device, dpsgd=c.dpsgd)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.context.model)

    @property
    def description(self) -> str:
        return self.trainer.description

    def to(self, device: torch.device) -> Self:
        return replace(self, context=replace(self.context, device=device))

    def start(self, state: ServerState) -> ServerState:
        return self.context.server.initial_state(self.layout.read(self.context.model))

    def broadcast(self, state: ServerState) -> Arrays:
        return {"weights": state["weights"].numpy()}

    def accepts(self, broadcast: Arrays) -> bool:
        weights = broadcast.get("weights")
        return weights is not None and (weights.shape, weights.dtype) == (
            (self.layout.dimension,),
            np.float32,
        )

    def blocks(self, sizes: np.ndarray) -> list[np.ndarray]:
        return self.trainer.blocks(sizes)

    def compute(
        self, broadcast: Arrays, block: ClientBlock, client_state: Mapping[int, Arrays], streams: Streams
    ) -> Computed:
        weights = torch.tensor(broadcast["weights"], device=self.context.device)
        trained = self.trainer.train(weights, block, streams.public, streams.secret)
        return Computed(trained.updates, {}, trained.event, trained.losses, trained.failures)

    def apply(self, state: ServerState, estimate: Tensor, number: int) -> tuple[ServerState, dict[str, Any]]:
        stepped = self.context.server.step(dict(state), estimate, number, self.context.rounds)
        if not math.isfinite(stepped["weights"].sum()):
            raise RunError(
                f"The model overflowed in round {number}: start again with a lower server.lr or train.lr."
            )
        return stepped, {}

    def result(self, state: ServerState) -> Tensor:
        return self.context.server.result(dict(state))
