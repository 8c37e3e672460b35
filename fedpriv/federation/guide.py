"""Updates computed by the server on declared public data, for codecs that are steered by them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedpriv.data.base import ArrayClients
from fedpriv.federation.plan import Plan
from fedpriv.federation.workload import Workload
from fedpriv.mechanisms.placements import Streams
from fedpriv.training.base import Trainer
from fedpriv.training.select import make_trainer

_MOST_BATCHES = 256


class PublicGuide:
    def __init__(self, plan: Plan, workload: Workload) -> None:
        self._plan, self._workload = plan, workload

    def __call__(self, weights: Tensor, streams: Streams) -> Tensor:
        """[n, d]: the update from each of some minibatches of the public data."""
        public, batch = self._workload.public, self._plan.settings.train.batch_size
        assert public is not None
        owners = streams.public.child("guide").generator().permutation(len(public.x)) // batch
        count = min(int(owners.max()) + 1, _MOST_BATCHES)
        clients = ArrayClients.from_owners(public.x, public.y, np.where(owners < count, owners, -1), count)
        start, rows = weights.to(self._workload.device), []
        for block in self._trainer.blocks(clients.sizes(np.arange(count))):
            updates = self._trainer.train(start, clients.block(block), streams.public, streams.secret).updates
            rows.append(
                updates.rows(torch.ones_like(updates.squared_norms(), dtype=torch.float32), slice(None))
            )
        return torch.cat(rows).cpu()

    @cached_property
    def _trainer(self) -> Trainer:
        load, public = self._workload, self._workload.public
        assert public is not None
        example = public.x[:8], public.y[:8]
        return make_trainer(
            load.model, load.loss, self._plan.settings.train, example=example, device=load.device
        )
