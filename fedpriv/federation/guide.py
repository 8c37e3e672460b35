"""Updates computed by the server on declared public data, for codecs that are steered by them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedpriv.core.randomness import SecretStream
from fedpriv.data.base import ArrayClients
from fedpriv.federation.plan import Plan
from fedpriv.federation.workload import Workload
from fedpriv.mechanisms.placements import Streams
from fedpriv.training.base import Trainer
from fedpriv.training.select import make_trainer


class PublicGuide:
    def __init__(self, plan: Plan, workload: Workload) -> None:
        self._plan, self._workload = plan, workload

    def __call__(self, weights: Tensor, streams: Streams) -> Tensor:
        """[n, d]: the update from each of some runs of consecutive public examples, in their order."""
        public, settings = self._workload.public, self._plan.settings
        assert public is not None
        most, stream = settings.codec.guide_rows, streams.public.child("guide")
        size = min(max(len(public.x) // most, 1), settings.train.batch_size)
        runs = len(public.x) // size
        starts = size * np.sort(stream.generator().choice(runs, min(runs, most), replace=False))
        order = (starts[:, None] + np.arange(size)).ravel()
        clients = ArrayClients(public.x, public.y, order, size * np.arange(len(starts) + 1))
        no_secret = SecretStream.create(stream.seed())  # clients see the result
        start, rows = weights.to(self._workload.device), torch.empty(len(starts), len(weights))
        for block in self._trainer.blocks(np.full(len(starts), size)):
            updates = self._trainer.train(start, clients.block(block), stream, no_secret).updates
            ones = torch.ones_like(updates.squared_norms(), dtype=torch.float32)
            rows[torch.as_tensor(block)] = updates.rows(ones, slice(None)).cpu()
        return rows

    @cached_property
    def _trainer(self) -> Trainer:
        load, public = self._workload, self._workload.public
        assert public is not None
        example = public.x[:8], public.y[:8]
        return make_trainer(
            load.model, load.loss, self._plan.settings.train, example=example, device=load.device
        )
