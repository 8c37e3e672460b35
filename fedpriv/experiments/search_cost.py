"""The privacy cost of a hyperparameter search and one final run, for the clients that they trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedpriv.accounting.accountant import epsilon
from fedpriv.accounting.accounts import Balance
from fedpriv.accounting.ledger import Ledger
from fedpriv.core.errors import InputError
from fedpriv.runs.folder import RunFolder

_LEAVE_THE_EVENTS = ("train.lr", "train.proximal", "server.", "clip.norm", "clip.quantile", "clip.rate")


def search_cost(trials: Sequence[Path], final: Path, keys: Sequence[str]) -> list[dict[str, Any]]:
    """A guarantee for each account. Every trial counts as the costliest, even one that failed.

    Trials are chosen in the light of earlier ones. An accountant may compose them only where the searched
    `keys` leave their privacy events as they are; otherwise, and where a run's own noise adapts, their budgets are
    added up, δ included.
    """
    tried, costs = [_balances(folder) for folder in trials], list[dict[str, Any]]()
    for name, last in _balances(final).items():
        account, runs = last.account, len(trials) + 1
        delta, method = account.delta, account.accountant
        worst = max((found[name] for found in tried if name in found), key=Balance.epsilon, default=last)
        if account.filter_order is None and all(key.startswith(_LEAVE_THE_EVENTS) for key in keys):
            spent = epsilon([*worst.worst_events() * len(trials), *last.worst_events()], delta, method)
            cost: dict[str, Any] = {"epsilon": spent, "delta": delta, "method": method}
        else:
            each = max(account.cap or 0, worst.epsilon(), last.epsilon())
            cost = {"epsilon": each * runs, "delta": delta * runs, "method": "basic"}
        costs.append(cost | {"unit": account.unit, "observers": account.observers, "pool": account.pool})
    # Held-out units are of the same kind as those that train, so the cost is the larger of the two.
    for pool in [cost for cost in costs if cost["pool"]]:
        for cost in costs:
            if cost["unit"] == pool["unit"]:
                cost |= {key: max(cost[key], pool[key]) for key in ("epsilon", "delta")}
    return [cost for cost in costs if not cost.pop("pool")]


def _balances(folder: Path) -> dict[str, Balance]:
    try:
        with Ledger(RunFolder(folder).ledger) as ledger:
            return ledger.balances
    except InputError:  # it was refused, and spent nothing
        return {}
