"""What a run left in its folder, however it ended. The ledger is the authority on rounds and on ε."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fedpriv.accounting.accounts import Balance
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.scope import Scope
from fedpriv.runs import folder as files
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.sharing import scope_of, shareable


@dataclass(frozen=True)
class RunRecord:
    path: Path
    rounds: int
    settings: dict[str, Any]
    """Without any list of users."""
    scope: Scope
    balances: list[Balance]
    phases: list[dict[str, Any]]
    metrics: list[dict[str, Any]]
    versions: dict[str, str]
    statement: dict[str, Any]
    summary: dict[str, Any]
    """Empty for a run that was killed or is still going, as `profile` is."""
    profile: dict[str, Any]
    diagnostics: list[dict[str, Any]]
    """They hold each round's realised cohort size, which must never reach a page."""

    @classmethod
    def read(cls, path: Path) -> "RunRecord":
        folder = RunFolder(path)
        with Ledger(folder.ledger) as ledger:
            rounds, scope = ledger.rounds, scope_of(ledger)
            phases = scope.applied_to_phases(ledger.spending())
            metrics = ledger.metrics()[:rounds]
        summary, profile = (
            found if (found := folder.read(name)).get("rounds") == rounds else {}
            for name in (files.SUMMARY, files.PROFILE)
        )
        return cls(
            path,
            rounds,
            shareable(ledger.run["settings"]),
            scope,
            list(ledger.balances.values()),
            phases,
            metrics,
            _versions(path / files.CONFIG),
            summary.get("statement", {}) | folder.read(files.STATEMENT),
            summary,
            profile,
            [row for row in folder.lines(files.DIAGNOSTICS) if 0 < row.get("round", 0) <= rounds],
        )

    def median(self, key: str) -> float | None:
        values = [row[key] for row in self.diagnostics if isinstance(row.get(key), int | float)]
        return statistics.median(values) if values else None


def read_json(path: Path) -> dict[str, Any]:
    return RunFolder(path.parent).read(path.name)


def _versions(path: Path) -> dict[str, str]:
    try:
        return dict(yaml.safe_load(path.read_bytes())["versions"])
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
        return {}
