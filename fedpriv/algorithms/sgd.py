"""Local SGD, the client of FedAvg (McMahan et al. 2017, arXiv:1602.05629)."""

from dataclasses import dataclass

from fedpriv.algorithms.client import ClientAlgorithm, Tensors


@dataclass(frozen=True)
class LocalSgd(ClientAlgorithm):
    lr: float
    linear = True

    def step(self, weights: Tensors, gradients: Tensors, start: Tensors, state: Tensors) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.sub_(gradient, alpha=self.lr)
