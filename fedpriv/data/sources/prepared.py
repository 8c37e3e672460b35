"""A file's private records, placed with their clients before there is a schema."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedpriv.core.errors import require
from fedpriv.data.base import ArrayClients, FederatedData
from fedpriv.data.placement import Placement
from fedpriv.data.preprocessing.encode import encode, fitting
from fedpriv.data.preprocessing.infer import InferenceOptions
from fedpriv.data.preprocessing.records import Records
from fedpriv.data.preprocessing.schema import Schema
from fedpriv.data.record_identity import contents
from fedpriv.data.tabular.words import counted


@dataclass(frozen=True)
class PreparedRecords:
    records: Records
    """All usable private records, held-out ones included."""
    placement: Placement = field(repr=False)
    options: InferenceOptions
    notes: tuple[str, ...]
    test_set: Callable[[Schema | None], Records | None] = field(repr=False)
    """The public test set, if there is one and it can be read with this schema."""
    describe: Callable[[Records, Schema, np.ndarray], list[str]] = field(repr=False)
    stated_tiers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """As in `FederatedData`."""

    @cached_property
    def clients(self) -> ArrayClients:
        """The training clients. Their `x` is `records`, and their `y` is zeros."""
        count = len(self.records)
        return self.placement.clients(
            self.records, np.zeros(count, np.int64), np.arange(count), self.records.groups
        )

    @property
    def private_held_out(self) -> bool:
        return self.held_out_units > 0

    @property
    def held_out_units(self) -> int:
        """How many users or artificial clients hold the private held-out records. Some may hold none."""
        return self.placement.held_out_units

    @property
    def held_out_shared(self) -> bool:
        """Whether those are the training clients."""
        return self.placement.held_out_shared

    @property
    def group_name(self) -> str | None:
        return self.records.group_name

    @property
    def artificial(self) -> bool:
        return self.placement.users is None

    @property
    def caveats(self) -> tuple[str, ...]:
        """Of the reading and the placement. `with_schema` repeats them."""
        return self.placement.caveats

    @property
    def user_ids(self) -> tuple[str, ...]:
        """As in `FederatedData`."""
        return self.placement.user_ids

    def fingerprint(self) -> str:
        """Changes when a record or its place does."""
        placed = self.placement
        arrays = (contents(self.records)[0], placed.trains_with, placed.scored_with, placed.identities)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    def with_schema(self, schema: Schema) -> FederatedData:
        """The same clients and hold-out, encoded. A record whose label does not fit the schema is left out."""
        # Each record is its own owner here, which tells the record that each example came from.
        records = _fitted(
            replace(self.records, owners=np.arange(len(self.records)), notes=self.notes), schema
        )
        notes = list(records.notes)
        examples = encode(records, schema, notes)
        notes += self.describe(records, schema, examples.y)
        test = None
        if (test_records := self.test_set(schema)) is not None:
            test_records = _fitted(test_records, schema)
            test_notes = list(test_records.notes)
            require(len(test_records) > 0, " ".join(["No test record fits the schema.", *test_notes]))
            test = encode(test_records, schema, test_notes)
            notes += [f"Test set: {note}" for note in test_notes]
        data = self.placement.federated(
            examples,
            np.asarray(examples.owners),
            schema.task_spec,
            test=test,
            notes=notes,
            schema=schema.as_json(),
            group_name=None if examples.groups is None else self.group_name or "text",
        )
        return replace(data, stated_tiers=self.stated_tiers)


def _fitted(records: Records, schema: Schema) -> Records:
    fits = fitting(records, schema)
    if fits.all():
        return records
    flat = records.labels is None or records.labels.ndim == 1
    return records.where(fits).noting(
        f"Check the labels: dropped {np.count_nonzero(~fits):,} of {counted(len(records), 'record')} whose "
        f"label does not fit the schema, such as {records.example('label', ~fits) if flat else 'a row of targets'}."
    )
