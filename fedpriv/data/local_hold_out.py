"""`eval.on=clients`: the examples that a client keeps out of training, to score the model on.

A simulated client and a device choose alike, by a keyed hash of each example, or of its group.
"""

import dataclasses

import numpy as np

from fedpriv.core.randomness import PublicStream
from fedpriv.data.base import Examples, FederatedData, in_memory
from fedpriv.data.identity import combined, copy_numbers, row_digests, uniform


def held_out_mask(examples: Examples, share: float, public_seed: int) -> np.ndarray:
    """`examples.owners` tells clients apart, where there are several."""
    count = len(examples.y)
    owners = np.zeros(count, np.int64) if examples.owners is None else examples.owners
    content = combined(row_digests(examples.x), row_digests(examples.y))
    if examples.groups is None:
        identities = combined(content, copy_numbers(combined(content, owners)))
    else:
        _, group = np.unique(combined(owners, examples.groups), return_inverse=True)
        totals = np.zeros(count, np.uint64)
        np.add.at(totals, group, content)
        identities = totals[group]
    return uniform(identities, PublicStream.from_seed(public_seed).child("local hold-out")) < share


def taken(examples: Examples, rows: np.ndarray) -> Examples:
    owners, groups = (None if each is None else each[rows] for each in (examples.owners, examples.groups))
    return Examples(examples.x[rows], examples.y[rows], owners, examples.unit, groups)


def with_local_hold_out(data: FederatedData, share: float, public_seed: int) -> FederatedData:
    """Its held-out examples are then the clients' own, in place of any others."""
    clients = in_memory(data.clients)
    owners = np.repeat(np.arange(clients.population), np.diff(clients.offsets))
    every = Examples(clients.x, clients.y, None, label_unit(data), clients.groups)
    own = dataclasses.replace(taken(every, clients.order), owners=owners)
    held = held_out_mask(own, share, public_seed)
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owners[~held], minlength=clients.population))])
    return dataclasses.replace(
        data,
        clients=dataclasses.replace(clients, order=clients.order[~held], offsets=offsets),
        held_out=taken(own, held),
        private_held_out=True,
        held_out_units=clients.population,
        held_out_shared=True,
        row_identities=None if data.row_identities is None else data.row_identities[~held],
        notes=(*data.notes, f"Each client keeps about {share:.0%} of its examples to score the model on."),
    )


def label_unit(data: FederatedData) -> tuple[float, float]:
    """As `Examples.unit`, also where there are no held-out examples to tell it."""
    label = (data.schema or {}).get("label") or {}
    if data.held_out is not None or data.task.kind != "regression":
        return (0.0, 1.0) if data.held_out is None else data.held_out.unit
    return float(label.get("center") or 0.0), float(label.get("scale") or 1.0)
