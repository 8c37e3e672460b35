"""The `train` config group: what each client does with its data in a round."""

from dataclasses import dataclass
from typing import Literal

from fedpriv.algorithms.client import ClientAlgorithm
from fedpriv.algorithms.fedprox import FedProx
from fedpriv.algorithms.sgd import LocalSgd
from fedpriv.core.bounds import Count, NonNegative, Positive


@dataclass(frozen=True)
class LocalTraining:
    lr: Positive | None = None
    epochs: Count = 1
    batch_size: Count = 20
    proximal: NonNegative = 0.0
    engine: Literal["auto", "layerwise", "vmap", "loop"] = "auto"
    precision: Literal["float32", "bfloat16"] = "float32"

    @property
    def learning_rate(self) -> float:
        """`lr`, which `make_trainer` requires to be set."""
        assert self.lr is not None
        return self.lr

    @property
    def algorithm(self) -> ClientAlgorithm:
        return FedProx(self.learning_rate, self.proximal) if self.proximal else LocalSgd(self.learning_rate)
