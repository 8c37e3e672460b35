"""Codecs that send a random part of the update, drawn afresh in each round from the public seed.

They scale by √(d/k) on the way out, so that a clip norm means what it did, and again on the way back, so that
the estimate is unbiased. Nothing is added to the download.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpriv.core.checks import between
from fedpriv.core.vectors import Layout, Updates
from fedpriv.mechanisms.codecs.base import Codec, Frame, Surroundings
from fedpriv.mechanisms.codecs.recoding import Rotation, flat, kept, recoded, refuse_correlated_noise
from fedpriv.mechanisms.noise.spending import State


def _sample(frame: Frame, length: int, count: int) -> tuple[np.ndarray, float]:
    """Some of `length` coordinates, and their gain."""
    chosen = frame.public.child("coordinates").generator().choice(length, count, replace=False)
    return np.sort(chosen), math.sqrt(length / count)


@dataclass(frozen=True)
class Freezing(Codec):
    """Random freezing (Zhu and Blaschko 2021): all but a share of the weights sit each round out."""

    keep: float = 0.1

    def __post_init__(self) -> None:
        between("codec.keep", self.keep, 1e-6, 1)

    def check(self, surroundings: Surroundings) -> None:
        refuse_correlated_noise("freezing", surroundings)

    def coded(self, layout: Layout) -> Layout:
        return flat(kept(self.keep, layout.dimension))

    def encode(self, updates: Updates, frame: Frame) -> Updates:
        coded = self.coded(frame.layout)
        chosen, gain = _sample(frame, frame.layout.dimension, coded.dimension)
        return recoded(updates, frame.layout, coded, lambda rows: rows[:, torch.from_numpy(chosen)] * gain)

    def decode(self, estimate: Tensor, frame: Frame) -> tuple[Tensor, State]:
        chosen, gain = _sample(frame, frame.layout.dimension, len(estimate))
        update = torch.zeros(frame.layout.dimension)
        update[torch.from_numpy(chosen)] = estimate * gain
        return update, {}


@dataclass(frozen=True)
class Projection(Codec):
    """A fast random projection: a share of the coordinates of the randomly rotated update."""

    keep: float = 0.1

    def __post_init__(self) -> None:
        between("codec.keep", self.keep, 1e-6, 1)

    def check(self, surroundings: Surroundings) -> None:
        refuse_correlated_noise("projection", surroundings)

    def coded(self, layout: Layout) -> Layout:
        return flat(kept(self.keep, layout.dimension))

    def encode(self, updates: Updates, frame: Frame) -> Updates:
        coded, rotation = self.coded(frame.layout), Rotation(frame.layout.dimension, frame.public)
        chosen, gain = _sample(frame, rotation.length, coded.dimension)

        def project(rows: Tensor) -> Tensor:
            return torch.from_numpy(rotation.forward(rows.cpu().numpy()).take(chosen, axis=1)) * gain

        return recoded(updates, frame.layout, coded, lambda rows: project(rows).to(rows.device))

    def decode(self, estimate: Tensor, frame: Frame) -> tuple[Tensor, State]:
        rotation = Rotation(frame.layout.dimension, frame.public)
        chosen, gain = _sample(frame, rotation.length, len(estimate))
        rotated = np.zeros(rotation.length, np.float32)
        rotated[chosen] = estimate.numpy() * gain
        return torch.from_numpy(rotation.back(rotated)), {}
