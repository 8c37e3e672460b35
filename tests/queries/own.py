"""Queries for tests: a private mean, training on centred inputs, and training with state on each client.

Importing this registers them, as a device's owner would have to.
"""

import dataclasses

import numpy as np
import torch

from fedpriv.core.vectors import DenseUpdates, Layout
from fedpriv.federation.query import Computed, Query
from fedpriv.queries import QUERIES
from fedpriv.queries.base import QuerySpec
from fedpriv.queries.model_update import ModelUpdate, Training

NAMES = {
    "mean": f"{__name__}:Mean",
    "centred": f"{__name__}:Centred",
    "remembering": f"{__name__}:Remembering",
}
QUERIES.classes.update(NAMES)
SITE = f"from fedpriv.queries import QUERIES\nQUERIES.classes.update({NAMES!r})\n"
"""As `sitecustomize.py`, it registers them in every process."""

MEAN = {"name": "mean", "query": {"name": "mean"}, "budget_share": 0.2, "rounds": 2, "clip_norm": 4.0}
TWO_PHASES = [MEAN, {"name": "training", "query": {"name": "centred"}}]
REMEMBERING = [{"name": "training", "query": {"name": "remembering"}}]


@dataclasses.dataclass(frozen=True)
class Mean(QuerySpec):
    def layout(self, model, task):
        return Layout(("mean",), (task.input_shape,))

    def build(self, context):
        return MeanQuery(self.layout(None, context.task))


@dataclasses.dataclass(frozen=True)
class MeanQuery(Query):
    layout: Layout
    description = "the mean input"

    def start(self, state):
        return {"mean": torch.zeros(self.layout.dimension)}

    def compute(self, broadcast, block, client_state, streams):
        sums = np.zeros((len(block.clients), self.layout.dimension), np.float32)
        np.add.at(sums, np.repeat(np.arange(len(sums)), block.sizes), block.x[block.rows])
        means = torch.from_numpy(sums / block.sizes.clip(min=1)[:, None]).float()
        return Computed(DenseUpdates(means, self.layout))

    def apply(self, state, estimate, number):
        return {"mean": state["mean"].lerp(estimate, 1 / number)}, {}


@dataclasses.dataclass(frozen=True)
class Centred(Training):
    def build(self, context):
        return CentredUpdate(context)


class CentredUpdate(ModelUpdate):
    def broadcast(self, state):
        return {**super().broadcast(state), "mean": state["mean"].numpy()}

    def compute(self, broadcast, block, client_state, streams):
        x, y = block.x[block.rows] - broadcast["mean"], block.y[block.rows]
        groups = None if block.groups is None else block.groups[block.rows]
        centred = dataclasses.replace(block, x=x, y=y, rows=np.arange(len(x)), groups=groups)
        return super().compute(broadcast, centred, client_state, streams)

    def result(self, state):
        """A linear model that takes the inputs as they are."""
        weights = super().result(state).clone()
        matrix, bias = self.layout.views(weights).values()
        bias -= matrix @ state["mean"]
        return weights


@dataclasses.dataclass(frozen=True)
class Remembering(Training):
    keeps_client_state = True

    def build(self, context):
        return RememberingUpdate(context)


class RememberingUpdate(ModelUpdate):
    """Each client sends its update plus half of what it sent last."""

    def compute(self, broadcast, block, client_state, streams):
        updates = super().compute(broadcast, block, {}, streams).updates
        rows, state = updates.rows(torch.ones_like(updates.squared_norms()).float(), slice(None)), {}
        for row, client in zip(rows, block.clients.tolist(), strict=True):
            before = client_state.get(client, {"sent": np.zeros(1, np.float32), "count": np.array(0)})
            row += torch.tensor(before["sent"]) / 2
            state[client] = {"sent": row.numpy().copy(), "count": before["count"] + 1}
        return Computed(DenseUpdates(rows, self.layout), state)
