"""FedProx (Li et al. 2020, arXiv:1812.06127): local SGD on the loss plus μ/2·‖w − w_start‖²."""

from dataclasses import dataclass

from fedpriv.algorithms.client import ClientAlgorithm, Tensors


@dataclass(frozen=True)
class FedProx(ClientAlgorithm):
    lr: float
    mu: float
    linear = True

    def step(self, weights: Tensors, gradients: Tensors, start: Tensors, state: Tensors) -> None:
        for weight, gradient, first in zip(weights, gradients, start, strict=True):
            weight.sub_(gradient + self.mu * (weight - first), alpha=self.lr)
