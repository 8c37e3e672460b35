"""What a search may vary, and how far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from fedpriv.core.components import checked
from fedpriv.core.errors import require
from fedpriv.experiments.arms import has_key

Trials = Annotated[int, Interval(ge=2, le=1000)]
_DATA = ("client", "data", "partition", "eval", "public", "faults", "tiers")
_SHARED = (*_DATA, "seed", "public_seed", "runtime", "device")
_BUDGET = ("epsilon", "delta", "noise_multiplier")


@dataclass(frozen=True)
class Span:
    """From `low` to `high`: on a log scale if `low` is above 0, and in whole numbers if the setting is one."""

    key: str
    low: float
    high: float
    relative: bool = False
    """Whether these are factors on what the planner would choose, which follows the noise."""

    def __post_init__(self) -> None:
        require(
            self.low < self.high,
            f"tune.{self.key}={self.low}..{self.high} is empty: put the lower end first.",
        )

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,)

    def __str__(self) -> str:
        return f"{self.key} from {self.low:g} to {self.high:g}{' times its default' if self.relative else ''}"


@dataclass(frozen=True)
class Choice:
    """One of `options`, each of which gives a value to every key."""

    keys: tuple[str, ...]
    options: tuple[tuple[Any, ...], ...]

    def __str__(self) -> str:
        return f"{' × '.join(self.keys)} among " + ", ".join(
            " × ".join(map(str, one)) for one in self.options
        )


Dimension = Span | Choice


@dataclass(frozen=True)
class Search:
    trials: Trials
    """For every arm. The first is the arm as it was given."""
    dimensions: tuple[Dimension, ...] = ()
    """Searched besides the usual ones, or in their place where the key is the same."""
    pinned: frozenset[str] = frozenset()
    """Keys that the user set, which are not searched unless `dimensions` names them."""

    def __post_init__(self) -> None:
        checked("tune", self.trials, Trials)
        for key in self.keys:
            group, _, name = key.partition(".")
            require(
                group not in _SHARED and name not in _BUDGET,
                f"tune.{key} would make the arms unlike in data or budget: sweep it with {key}=a,b instead.",
            )

    @property
    def keys(self) -> list[str]:
        return [key for dimension in self.dimensions for key in dimension.keys]

    def space(self, values: Mapping[str, Any]) -> list[Dimension]:
        """The dimensions that an arm with these settings has."""
        usual = [Span("train.lr", 0.2, 5, relative=True), Span("server.lr", 0.2, 5, relative=True)]
        if has_key(values, "clip.quantile"):
            usual.append(Span("clip.quantile", 0.1, 0.9))
        elif values["clip"].get("norm") is not None:
            usual.append(Span("clip.norm", 0.2, 5, relative=True))
        free = [span for span in usual if span.key not in {*self.pinned, *self.keys}]
        return [d for d in (*free, *self.dimensions) if all(has_key(values, key) for key in d.keys)]
