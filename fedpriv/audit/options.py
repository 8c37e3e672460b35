"""The `audit.*` settings. conf/audit.yaml describes them and holds their defaults."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval

from fedpriv.core.bounds import Whole
from fedpriv.core.defaults import defaults_of
from fedpriv.core.errors import require

Attack = Literal["canaries", "membership", "inversion", "memorisation", "leaks"]
_DEFAULTS = defaults_of("audit")


@dataclass(frozen=True)
class AuditSettings:
    attacks: tuple[Attack, ...] = tuple(_DEFAULTS["attacks"])
    canaries: Annotated[int, Interval(ge=20, le=100_000)] = _DEFAULTS["canaries"]
    unit: Literal["user", "record"] | None = _DEFAULTS["unit"]
    tier: Whole | None = _DEFAULTS["tier"]
    inversion_steps: Annotated[int, Interval(ge=1, le=100_000)] = _DEFAULTS["inversion_steps"]

    def __post_init__(self) -> None:
        require(bool(self.attacks), "audit.attacks is empty: name one, such as audit.attacks=[canaries].")
