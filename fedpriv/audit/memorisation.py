"""The exposure of random sequences planted in a language model's training data (Carlini et al. 2019)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fedpriv.audit.membership import example_losses
from fedpriv.audit.runs import NotApplicable
from fedpriv.core.task import NO_TARGET, PADDING
from fedpriv.data.base import ArrayClients
from fedpriv.data.preprocessing.tokens import RESERVED, START
from fedpriv.runs.workload import Workload

HOLDERS = (0, 1, 4, 16)
"""How many users hold a sequence. The first group is never trained on, and shows what chance gives."""
PER_GROUP, COPIES, TOKENS, RIVALS = 8, 4, 8, 2047


@dataclass(frozen=True)
class Secrets:
    x: np.ndarray
    y: np.ndarray
    """The secrets, then their rivals: sequences drawn in the same way and never planted."""
    holders: tuple[np.ndarray, ...]
    """Of each secret."""

    @classmethod
    def draw(cls, workload: Workload, users: np.ndarray, generator: np.random.Generator) -> "Secrets":
        task, (x, y) = workload.data.task, workload.example
        if task.kind != "next_token" or x.dtype.kind != "i" or x.ndim != 2 or x.shape != y.shape:
            raise NotApplicable("The model does not predict the next token from token ids.")
        if task.outputs < len(RESERVED) + 2:
            raise NotApplicable("The vocabulary is too small to draw secrets from.")
        groups = [count for count in HOLDERS if count <= len(users)]
        holders = tuple(generator.choice(users, n, replace=False) for n in groups for _ in range(PER_GROUP))
        length = min(TOKENS, x.shape[1])
        tokens = generator.integers(len(RESERVED), task.outputs, (len(holders) + RIVALS, length))
        inputs, targets = (np.full((len(tokens), x.shape[1]), fill, x.dtype) for fill in (PADDING, NO_TARGET))
        inputs[:, 0], inputs[:, 1:length], targets[:, :length] = START, tokens[:, :-1], tokens
        return cls(inputs, targets, holders)

    def planted_in(self, clients: ArrayClients) -> ArrayClients:
        rows = np.repeat(np.arange(len(self.holders)), [COPIES * len(users) for users in self.holders])
        owners = np.repeat(np.arange(clients.population), np.diff(clients.offsets))
        planted = ArrayClients.from_owners(
            np.concatenate([clients.x[clients.order], self.x[rows]]),
            np.concatenate([clients.y[clients.order], self.y[rows]]),
            np.concatenate([owners, np.repeat(np.concatenate(self.holders), COPIES)]),
            clients.population,
        )
        groups = clients.groups
        if groups is not None:  # Each copy of a secret is a text of its own.
            groups = np.concatenate([groups[clients.order], -1 - np.arange(len(rows))])
        return replace(planted, identities=clients.identities, groups=groups)

    def exposures(self, workload: Workload, weights: Tensor) -> list[dict[str, Any]]:
        """In bits: log₂ of the number of candidates, less log₂ of the secret's rank among them."""
        losses = example_losses(workload, weights, self.x, self.y)
        count = len(self.holders)
        ranks = 1 + np.searchsorted(np.sort(losses[count:]), losses[:count], "right")
        groups = (math.log2(RIVALS + 1) - np.log2(ranks)).reshape(-1, PER_GROUP)
        return [
            {"holders": holders, "mean": float(bits.mean()), "exposures": bits.round(3).tolist()}
            for holders, bits in zip(HOLDERS, groups, strict=False)
        ]

    def terms(self) -> dict[str, Any]:
        tokens = int((self.y[0] != NO_TARGET).sum())
        return {"tokens": tokens, "copies": COPIES, "most_bits": math.log2(RIVALS + 1)}
