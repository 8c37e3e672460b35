"""What the sources of the user's own arrays, images and text share. Each adds only its file format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedpriv.core.checks import fraction
from fedpriv.core.errors import InputError, require
from fedpriv.data.base import DataRequest, Examples, FederatedData, Partition
from fedpriv.data.files import existing, train_and_test
from fedpriv.data.names import number_users
from fedpriv.data.preprocessing.records import Recipe, Records, encode, infer, usable
from fedpriv.data.preprocessing.schemas import Schema
from fedpriv.data.split import HoldOut, federate

_NO_USERS = (
    'The data names no users, so the protected "user" is an artificial client: the user-level ε does not '
    "cover a real person who has several examples."
)


@dataclass(frozen=True)
class FileSource(ABC):
    name: ClassVar[str]

    path: str | None = None
    test_path: str | None = None
    test_fraction: float = 0.2
    hold_out: HoldOut = "users"
    schema: str | None = None

    def __post_init__(self) -> None:
        fraction("data.test_fraction", self.test_fraction, zero=True)
        self.recipe()

    @abstractmethod
    def recipe(self) -> Recipe: ...

    @abstractmethod
    def records(self, path: Path, schema: Schema | None, labelled: bool) -> Records:
        """Everything at `path`, in order. Unless `labelled`, neither labels nor users are needed."""

    def training_records(self, schema: Schema | None, labelled: bool) -> Records:
        return self.records(train_and_test(existing("data.path", self.path))[0], schema, labelled)

    def test_records(self, schema: Schema | None) -> Records | None:
        """The test set that comes with the data at `path`, if any."""
        folder = train_and_test(existing("data.path", self.path))[1]
        return None if folder is None else self.records(folder, schema, True)

    def partition(self, requested: Partition) -> Partition:
        return requested

    def load(self, request: DataRequest) -> FederatedData:
        request = replace(request, partition=self.partition(request.partition))
        schema = Schema.from_file(self.schema, self.name) if self.schema else None
        train, notes = _cleaned(self.training_records(schema, True), "data")
        if self.test_path:
            test: Records | None = self.records(existing("data.test_path", self.test_path), schema, True)
        else:
            test = self.test_records(schema)
        if test is not None:
            test, test_notes = _cleaned(test, "test set")
            notes += [f"Test set: {note}" for note in test_notes]

        caveats = [_NO_USERS] if train.users is None else []
        if schema is None:
            schema, learnt = infer(train, test, replace(self.recipe(), tokenizer=request.tokenizer))
            if learnt:
                caveats.append(
                    f"Preprocessing (the {' and the '.join(learnt)}) was inferred from the data without "
                    "noise, outside the guarantee: review schema.json, and give a public one as data.schema."
                )
        owners, test_owners, merged = _owners(train, test)
        if merged:
            notes.append(f"Merged {merged:,} user id(s) into another that differs only in how it is typed.")
        return federate(
            encode(train, schema, owners),
            schema.task_spec,
            request,
            test=None if test is None else encode(test, schema, test_owners),
            test_fraction=self.test_fraction,
            hold_out=self.hold_out,
            notes=notes,
            caveats=caveats,
            schema=schema.to_json(self.name),
        )

    def read(self, schema: dict[str, Any] | None, *, labelled: bool = True) -> Examples:
        if schema is not None:
            known = Schema.from_json(schema, self.name)
        elif self.schema:
            known = Schema.from_file(self.schema, self.name)
        else:
            raise InputError(
                "One party's data is prepared by a shared schema: set data.schema to a schema.json."
            )
        found = self.training_records(known, labelled)
        records = Records(found.inputs, found.labels if labelled else None)
        return encode(usable(records)[0] if labelled else records, known, labelled=labelled)


def _cleaned(records: Records, what: str) -> tuple[Records, list[str]]:
    kept, dropped = usable(records)
    notes = [*records.notes, *dropped]
    require(
        len(kept) > 0, " ".join([f"The {what} holds no usable record: check its path and settings.", *notes])
    )
    return kept, notes


def _owners(train: Records, test: Records | None) -> tuple[np.ndarray | None, np.ndarray | None, int]:
    """One numbering for the users of both sets, and the count of merged spellings."""
    if train.users is None:
        return None, None, 0
    if test is None or test.users is None:
        numbers, merged = number_users(train.users)
        return numbers, None, merged
    numbers, merged = number_users(np.concatenate([train.users, test.users], dtype=object))
    return numbers[: len(train)], numbers[len(train) :], merged
