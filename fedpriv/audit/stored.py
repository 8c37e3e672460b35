"""What audits and exports write down. Nothing here loads torch."""

import copy
from collections.abc import Mapping
from typing import Any

FORMAT = 1
FINDINGS = "audit.json"
BESIDE_RUN = "audit"
"""The folder, inside a run's, that holds the audit of that run."""
CAVEAT = (
    "A failed attack proves nothing: a stronger one may exist. Only the proven upper bound is a guarantee, and "
    "only a lower bound above it shows a bug."
)


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the lists that say something of particular users."""
    values = copy.deepcopy(dict(settings))
    for group, key in (("data", "drop_users"), ("tiers", "of_client")):
        if listed := values.get(group, {}).get(key):
            values[group][key] = f"{len(listed)} withheld"
    return values
