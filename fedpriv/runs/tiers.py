"""Turns tiers given by user into tiers by client, once the data is loaded. A plan needs the settings alone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import yaml

from fedpriv.core.components import parse
from fedpriv.core.errors import InputError, require
from fedpriv.core.randomness import PublicStream
from fedpriv.data.base import RULES, Clients
from fedpriv.data.files import MIB, existing, read_text
from fedpriv.data.identity import choice, digests
from fedpriv.data.tabular.words import compact_key, counted, shown
from fedpriv.data.user_ids import user_keys
from fedpriv.mechanisms.personal_budgets import Tiers

_MOST_BYTES = 64 * MIB


class LoadedUsers(Protocol):
    """`FederatedData` or `PreparedRecords`."""

    @property
    def clients(self) -> Clients: ...

    @property
    def user_ids(self) -> Sequence[str]: ...

    @property
    def stated_tiers(self) -> Sequence[tuple[str, str]]: ...


def resolved_tiers(values: Mapping[str, Any], data: LoadedUsers) -> dict[str, Any]:
    """The settings to change, by dotted key. They hold no user id, and resolving them again changes nothing.

    A user's tier follows from that user's id or rows alone. `values` need their `public_seed`.
    """
    tiers, seed = parse(Tiers, values.get("tiers"), "tiers"), values["public_seed"]
    if not tiers.epsilons or values.get("rules", RULES) == 1:
        return {}
    if tiers.resolved_for is not None:
        require(
            tiers.resolved_for == seed,
            "tiers.of_client was worked out for another run's clients: give the tiers anew, without "
            "tiers.resolved_for.",
        )
        return {}
    if not data.user_ids:
        require(
            tiers.of_user is None and tiers.column is None,
            "tiers.of_user and tiers.column need clients that are the data's own users: set data.user and "
            "leave partition out, or give tiers.shares.",
        )
        return {}

    ids = list(data.user_ids[: data.clients.population])
    if tiers.of_user is not None:
        found = _looked_up(ids, _listed(tiers.of_user), tiers, "tiers.of_user")
    elif tiers.column is not None:
        found = _looked_up(ids, data.stated_tiers, tiers, "tiers.column")
    elif tiers.of_client is not None:
        require(
            set(data.user_ids) - {""} == set(map(str, range(len(tiers.of_client)))),
            f"tiers.of_client lists the tiers of users 0 to {len(tiers.of_client) - 1:,}, held-out ones "
            "included, and this data's ids are others: give tiers.of_user, a mapping from id to tier.",
        )
        found = _looked_up(ids, enumerate(tiers.of_client), tiers, "tiers.of_client")
    else:
        shares = np.array(tiers.shares or [1.0] * len(tiers.epsilons))
        found = choice(digests(ids), shares, PublicStream.from_seed(seed).child("tiers")).tolist()
    for empty in set(range(len(tiers.epsilons))) - set(found):
        raise InputError(
            f"None of the {len(ids):,} users who train is in tier {empty}: give it more users, or remove it "
            "from tiers.epsilons."
        )
    return {"tiers.of_client": found, "tiers.shares": None, "tiers.of_user": None, "tiers.resolved_for": seed}


def _listed(given: Mapping[Any, Any] | str) -> Iterable[tuple[Any, Any]]:
    """In a file, ids stay text, and an id that is listed twice is kept twice."""
    if not isinstance(given, str):
        return given.items()
    try:
        node = yaml.compose(read_text(existing("tiers.of_user", given), _MOST_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        node = None
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    require(
        bool(pairs) and all(isinstance(part, yaml.ScalarNode) for pair in pairs for part in pair),
        f"tiers.of_user={given} is not a JSON or YAML mapping from user id to tier: correct it.",
    )
    return [(user.value, tier.value) for user, tier in pairs]


def _looked_up(ids: list[str], stated: Iterable[tuple[Any, Any]], tiers: Tiers, key: str) -> list[int]:
    """A user with several tiers gets the strictest, as does a client that stands for no user."""
    pairs = [(str(user), str(tier)) for user, tier in stated if tier not in (None, "")]
    positions = {str(index): index for index in range(len(tiers.epsilons))}
    known: dict[str, int] = {}
    for user, (_, text) in zip(user_keys([user for user, _ in pairs]), pairs, strict=True):
        if (tier := positions.get(compact_key(text))) is None:
            raise InputError(
                f"{key} holds {shown(text)}, which is no tier: give positions in tiers.epsilons, from 0 to "
                f"{len(positions) - 1}."
            )
        known[user] = min(tier, known.get(user, tier), key=tiers.epsilons.__getitem__)
    known[""] = int(np.argmin(tiers.epsilons))
    keys = user_keys(ids)
    if lacking := [user for user, own in zip(ids, keys, strict=True) if own not in known]:
        raise InputError(
            f"{key} gives no tier to {counted(len(lacking), 'user')}, such as {shown(lacking[0])}: give each one."
        )
    return [known[own] for own in keys]
