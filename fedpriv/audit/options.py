"""The `audit.*` settings."""

from dataclasses import dataclass
from typing import Literal

from fedpriv.core.checks import between
from fedpriv.core.errors import require

Attack = Literal["canaries", "membership", "inversion", "memorisation"]


@dataclass(frozen=True)
class AuditSettings:
    attacks: tuple[Attack, ...] = ("canaries", "membership", "inversion", "memorisation")
    canaries: int = 1000
    unit: Literal["user", "record"] | None = None
    """What a canary is. `None` follows the run's headline guarantee."""
    tier: int | None = None
    """That canary clients join, under personal budgets. `None` is the loosest."""
    inversion_steps: int = 200

    def __post_init__(self) -> None:
        require(bool(self.attacks), "audit.attacks is empty: name one, such as audit.attacks=[canaries].")
        between("audit.canaries", self.canaries, 20, 100_000)
        between("audit.tier", self.tier, 0)
        between("audit.inversion_steps", self.inversion_steps, 1, 100_000)
