"""The `train` config group: what each client does with its data in a round."""

from dataclasses import dataclass

from fedpriv.core.checks import between, positive
from fedpriv.core.errors import one_of

ENGINES = ("auto", "layerwise", "vmap", "loop")
PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class LocalTraining:
    """Local SGD, with the proximal term of FedProx (Li et al. 2020) when `proximal` is above 0."""

    lr: float | None = None
    epochs: int = 1
    batch_size: int = 20
    proximal: float = 0.0
    engine: str = "auto"
    precision: str = "float32"

    def __post_init__(self) -> None:
        positive("train.lr", self.lr)
        between("train.epochs", self.epochs, 1)
        between("train.batch_size", self.batch_size, 1)
        between("train.proximal", self.proximal, 0)
        one_of("train.engine", self.engine, ENGINES)
        one_of("train.precision", self.precision, PRECISIONS)

    @property
    def learning_rate(self) -> float:
        """`lr`, which `make_trainer` requires to be set."""
        assert self.lr is not None
        return self.lr

    @property
    def pull(self) -> float:
        """The share of the way back to the round's weights that the proximal term moves in a step."""
        return self.learning_rate * self.proximal
