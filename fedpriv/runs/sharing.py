"""What of a run may be handed out, and with which words. Nothing here loads torch."""

import copy
from collections.abc import Mapping
from typing import Any

from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.scope import Scope
from fedpriv.runs.folder import STATEMENT, RunFolder


def scope_of(ledger: Ledger) -> Scope:
    """From the statement beside it. Apply it to the ledger's guarantees before anyone sees them."""
    return Scope.stored(RunFolder(ledger.path.parent).read(STATEMENT), ledger.run["settings"])


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the lists that say something of particular users."""
    values = copy.deepcopy(dict(settings))
    tiers = [("tiers", key) for key in values.get("tiers", {}) if key.startswith("of_")]
    for group, key in (("data", "drop_users"), *tiers):
        if (listed := values.get(group, {}).get(key)) and not isinstance(listed, str):
            values[group][key] = f"{len(listed)} withheld"
    return values
