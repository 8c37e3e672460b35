"""What a device's owner allows. It lives in the device's own folder, and nothing from the server changes it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from fedpriv.core.checks import between, fraction
from fedpriv.core.components import parse
from fedpriv.core.errors import InputError, one_of, require
from fedpriv.deploy import stored

FILE = "policy.yaml"
_MODES = ("central", "distributed", "local", "local_dpsgd", "none")


@dataclass(frozen=True)
class Policy:
    epsilon: float | None = 10.0
    """Over the device's lifetime, across all runs and servers. `None` is no limit."""
    delta: float = 1e-5
    unit: Literal["user", "record"] = "user"
    """What ε protects: all the device's data at once, or any one record of it."""
    modes: tuple[str, ...] = _MODES[:-1]
    min_cohort: int = 2
    """The fewest devices in a secure sum. 1 also allows sending an update without the device's own noise bare."""
    max_dropout: float = 0.5
    min_collusion: float = 0.05
    max_weights: int = 20_000_000

    def __post_init__(self) -> None:
        between("policy.epsilon", self.epsilon, 0.01, 10_000)
        fraction("policy.delta", self.delta)
        for mode in self.modes:
            one_of("policy.modes", mode, _MODES)
        between("policy.min_cohort", self.min_cohort, 1)
        fraction("policy.max_dropout", self.max_dropout, zero=True)
        fraction("policy.min_collusion", self.min_collusion, zero=True)
        between("policy.max_weights", self.max_weights, 1)
        require(
            "none" not in self.modes or self.epsilon is None,
            "policy.modes includes none, which no budget can cover: remove it, or set policy.epsilon=null.",
        )

    @classmethod
    def read(cls, folder: Path, changes: Mapping[str, Any] | None = None) -> "Policy":
        """The folder's policy, or the default one, with these changes."""
        path, values = folder / FILE, {}
        if path.exists():
            values = stored.versioned(path, plain(stored.read(path, 1 << 16), str(path)))
        return parse(cls, values | dict(changes or {}), "policy")

    def write(self, folder: Path) -> None:
        values = {"format": stored.FORMAT, **dataclasses.asdict(self), "modes": list(self.modes)}
        stored.write(folder / FILE, yaml.safe_dump(values, sort_keys=False, default_flow_style=None))


def plain(text: str, origin: str) -> Any:
    """YAML as the rest of the config reads it, where 1e-6 is a number."""
    from omegaconf._utils import get_yaml_loader

    try:
        return yaml.load(text, get_yaml_loader())
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML ({' '.join(str(error).split())}): mend it.") from None
