"""Observers turn what they see of a run into scores that are high for the canaries that were included.

They know the directions, the signs and the settings. They never see the coins.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fedpriv.audit.canaries import Canaries
from fedpriv.audit.runs import in_the_clear, public_streams
from fedpriv.core.capabilities import Capability
from fedpriv.core.vectors import DenseUpdates
from fedpriv.federation.messages import Request
from fedpriv.federation.query import ServerState
from fedpriv.mechanisms.bounded import chunks
from fedpriv.mechanisms.codecs.base import Frame
from fedpriv.planning.plan import Plan

_STRONGEST_TURN = 4.0  # standard deviations; a sharper likelihood would rest on one round's tail


@dataclass(frozen=True)
class CanaryScores:
    canaries: np.ndarray
    """Those that this statistic says something about."""
    values: np.ndarray
    centred: bool = True
    """Whether a canary that contributes nothing scores 0 on average."""


def final_model(canaries: Canaries, change: np.ndarray) -> list[CanaryScores]:
    """Each direction's share in the whole change of the model (Andrew et al. 2023)."""
    steady = np.flatnonzero(~canaries.alternating)
    return [CanaryScores(steady, canaries.directions.project(change)[steady])]


def released_update(plan: Plan, before: ServerState, after: ServerState) -> np.ndarray:
    """A round's noisy mean update, up to its scale. The optimiser is public, so the models reveal this much."""
    for name in ("velocity", "first"):
        if name in after:
            return (after[name] - plan.settings.server.momentum * before.get(name, 0.0)).numpy()
    return (after["weights"] - before["weights"]).numpy()


class Rounds:
    """What one observer has seen along each direction, a round at a time."""

    def __init__(self, canaries: Canaries) -> None:
        self._canaries = canaries
        self._seen: list[np.ndarray] = []
        self._signs: list[np.ndarray] = []

    def add(self, seen: np.ndarray, signs: np.ndarray) -> None:
        self._seen.append(seen.astype(np.float32))
        self._signs.append(signs.astype(np.int8))

    def add_sum(self, update: np.ndarray, signs: np.ndarray) -> None:
        self.add(_standardised(self._canaries.directions.project(update)), signs)

    def known_participations(self) -> list[CanaryScores]:
        """The signed sum over a canary's turns; then the same with whatever those turns share taken out."""
        seen, signs = np.array(self._seen), np.array(self._signs, np.float32)
        balanced = signs - np.abs(signs) * signs.sum(0) / np.abs(signs).sum(0).clip(min=1)
        found = []
        for weights in (signs, balanced):
            lengths = np.linalg.norm(weights, axis=0)
            some = np.flatnonzero(lengths > 1e-3)
            found.append(CanaryScores(some, (weights * seen).sum(0)[some] / lengths[some]))
        return found

    def secret_participations(self, rate: float, noise_std: float) -> list[CanaryScores]:
        """The log-likelihood ratio of turns taken at this rate; then the same without what all rounds share."""
        seen, signs = np.array(self._seen), np.array(self._signs, np.float32)
        shift, everyone = 1 / max(noise_std, 1 / _STRONGEST_TURN), np.arange(len(self._canaries))

        def evidence(along: np.ndarray) -> np.ndarray:
            absent = math.log1p(-rate) if rate < 1 else -math.inf
            return np.logaddexp(absent, math.log(rate) + shift * along - shift**2 / 2).sum(0)

        found = []
        for view in (seen, _standardised(seen - np.median(seen, axis=0))):
            against = evidence(-signs * view) if self._canaries.replaced else 0.0
            found.append(CanaryScores(everyone, evidence(signs * view) - against, centred=False))
        return found


class Replies:
    """A server that sees each client's own vector, as if secure aggregation were absent or broken."""

    def __init__(self, plan: Plan, canaries: Canaries) -> None:
        self._plan, self._canaries = plan, canaries
        self._seen = np.zeros(len(canaries))
        self.rounds = Rounds(canaries)

    def overhear(self, request: Request, rows: np.ndarray) -> None:
        plan, streams = self._plan, public_streams(self._plan, request.round)
        owners, held = self._canaries.held_by(request.clients)
        updates = _standardised(np.stack([in_the_clear(plan, row, streams) for row in rows]))
        if Capability.IDENTITY_CODEC in plan.settings.codec.provides:
            self._seen[held] = self._canaries.directions.project(updates)[owners, held]
            return
        frame = Frame(plan.layout, request.state, streams.public)
        for some in chunks(len(held), plan.layout.dimension):
            self._seen[held[some]] = (self._coded(held[some], frame) * updates[owners[some]]).sum(1)

    def close_round(self, signs: np.ndarray) -> None:
        self.rounds.add(self._seen, signs)
        self._seen = np.zeros_like(self._seen)

    def _coded(self, held: np.ndarray, frame: Frame) -> np.ndarray:
        """These canaries' directions as the codec would send them."""
        rows = self._canaries.directions.sums(len(held), np.arange(len(held)), held, np.ones(len(held)))
        coded = self._plan.settings.codec.encode(DenseUpdates(torch.from_numpy(rows), frame.layout), frame)
        return _standardised(coded.rows(torch.ones_like(coded.squared_norms()).float(), slice(None)).numpy())


def _standardised(values: np.ndarray) -> np.ndarray:
    """Each round in units of its own spread, since clip norms and rates change."""
    spread = np.sqrt(np.square(values).mean(-1, keepdims=True))
    return values / np.where(spread > 0, spread, 1.0)
