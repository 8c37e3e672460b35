"""The one pipeline for the user's own files: read records, make clients, infer a schema, and encode."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np

from fedpriv.core.bounds import FractionOrZero
from fedpriv.core.errors import InputError, require
from fedpriv.data import legacy
from fedpriv.data.base import RULES, DataRequest, Examples, FederatedData, Partition
from fedpriv.data.files import existing, train_and_test
from fedpriv.data.placement import Units, place
from fedpriv.data.preprocessing.encode import encode, encode_locally
from fedpriv.data.preprocessing.infer import InferenceOptions, Inferred, infer
from fedpriv.data.preprocessing.records import Records
from fedpriv.data.preprocessing.schema import Schema
from fedpriv.data.preprocessing.schema_caveats import INFERRED_TABLE, cost_caveats
from fedpriv.data.preprocessing.schema_files import parse_schema, read_schema
from fedpriv.data.preprocessing.task_check import check_task
from fedpriv.data.record_identity import units_of
from fedpriv.data.sources.prepared import PreparedRecords
from fedpriv.data.split import HoldOut, federate, split_rows
from fedpriv.data.tabular.words import counted
from fedpriv.data.user_ids import UserRule, find_users, user_keys

FEW_USERS = 20
"""With fewer, whole users are too costly to give up and too few to score on, so rows are held out."""
_NO_USERS = (
    'The data names no users, so the protected "user" is an artificial client: the user-level ε does not '
    "cover a real person who has several examples."
)
_BUNDLED_TEST_SET = (
    "The test set that came with the data names users, and is scored without noise, so the scores can reveal "
    "their test records: give it as data.test_path to declare it public, or remove it to hold out a private share."
)


@dataclass(frozen=True)
class FileSource(ABC):
    """A subclass adds its file format, and the settings of `InferenceOptions` that apply to it."""

    name: ClassVar[str]
    tabular: ClassVar[bool] = False
    """If so, test records need no user."""
    rules: ClassVar[int] = RULES
    """It is no `data.` setting: `under` gives a copy that has its own."""

    path: str | None = None
    test_path: str | None = None
    test_fraction: FractionOrZero = 0.2
    hold_out: HoldOut = "users"
    schema: str | None = None
    infer: Literal["auto", "private", "exact"] = "auto"

    def __post_init__(self) -> None:
        self.options()

    @abstractmethod
    def records(self, path: Path, schema: Schema | None, labelled: bool) -> Records:
        """Everything at `path`, in order. Unless `labelled`, neither labels nor users are needed."""

    def training_records(self, schema: Schema | None, labelled: bool) -> Records:
        return self.records(train_and_test(existing("data.path", self.path))[0], schema, labelled)

    def test_records(self, schema: Schema | None, train: Records) -> Records | None:
        """`None` if there is no test set, or if it can only be read once there is a schema."""
        if self.test_path:
            return self.records(existing("data.test_path", self.test_path), schema, True)
        return self.bundled_test_records(schema)

    def bundled_test_records(self, schema: Schema | None) -> Records | None:
        """The test set that comes with the data at `path`, if any."""
        folder = train_and_test(existing("data.path", self.path))[1]
        return None if folder is None else self.records(folder, schema, True)

    def partition(self, requested: Partition) -> Partition:
        return requested

    def describe(self, records: Records, schema: Schema, y: np.ndarray) -> list[str]:
        return []

    def with_tier_column(self, name: str | int | None) -> Self:
        """A copy whose training records answer `column(name)`."""
        require(name is None, f"data={self.name} has no columns for tiers.column: give tiers.of_user.")
        return self

    def under(self, rules: int) -> Self:
        return self._with("rules", rules)

    def own_schema(self) -> Schema | None:
        return read_schema(self.schema, self.name) if self.schema else None

    def prepare(self, request: DataRequest) -> PreparedRecords:
        """Read the records and place them. Nothing is inferred from them."""
        request, schema = replace(request, partition=self.partition(request.partition)), self.own_schema()
        records = self.with_tier_column(request.tier_column).training_records(schema, True)
        numbered = records.wanted(user_keys).with_users(user_keys)  # A user with no usable record counts too.
        records = _not_empty(numbered.usable(user_keys), "data")
        notes, options = list(records.notes), replace(self.options(), tokenizer=request.tokenizer)
        if schema is None:
            if options.task == "auto" and records.task:
                options = replace(options, task=records.task)
                notes.append(
                    f"The task is {records.task}, as the file's layout says; data.task changes that."
                )
            check_task(records, options)
        test = self._test_set(schema, records, user_keys)
        share = 0 if self.test_path or test is not None else self.test_fraction
        hold_out = self._hold_out(len(records.user_ids), notes)
        placed = place(self._units(records, schema), request, share, hold_out)
        caveats = [*records.caveats, *placed.caveats]
        if test is not None and test.has("user") and not (placed.held_out_units or self._declares_test_set()):
            caveats.append(_BUNDLED_TEST_SET)
        return PreparedRecords(
            records,
            replace(placed, caveats=tuple(dict.fromkeys(caveats))),
            options,
            tuple(notes),
            partial(self._same_or_new_test_set, test, schema, records),
            self.describe,
            _stated_tiers(numbered, request.tier_column),
        )

    def load(self, request: DataRequest) -> FederatedData:
        if request.rules == 1:
            return self.under(1)._load_by_position(request)
        return self.encoded(self.prepare(request))

    def encoded(self, prepared: PreparedRecords) -> FederatedData:
        """Without a schema of its own, it infers one exactly, from the records that train."""
        schema = self.own_schema()
        caveats = [] if schema is None else cost_caveats(schema)
        if schema is None:
            training = prepared.records.where(prepared.placement.trains_with >= 0)
            found = infer(training, np.ones(len(training), bool), prepared.test_set(None), prepared.options)
            schema, caveats = found.schema, _inference_caveats(found)
            prepared = replace(prepared, notes=(*prepared.notes, *found.notes))
        data = prepared.with_schema(schema)
        needs = (
            "Regression needs numbers as labels"
            if data.task.kind == "regression"
            else "It lacks their classes"
            if schema.class_names
            else f"Their labels are not those of {data.task.kind}"
        )
        require(
            data.clients.examples > 0,
            f"No training record fits the schema. {needs}: correct the labels, data.task or data.schema.",
        )
        return replace(data, caveats=(*data.caveats, *caveats, *[INFERRED_TABLE] * schema.inferred))

    def _with(self, attribute: str, value: object) -> Self:
        changed = copy.copy(self)
        object.__setattr__(changed, attribute, value)
        return changed

    def _declares_test_set(self) -> bool:
        """By `data.test_path`, or by a `data.test_split` other than the source's default."""
        default = getattr(type(self), "test_split", None)
        return bool(self.test_path) or getattr(self, "test_split", None) != default

    def _units(self, records: Records, schema: Schema | None) -> Units:
        """A partition may go by the task and the classes only as far as they are public."""
        if schema is None:
            task, threshold, classes = self.options().task, self.options().threshold, records.classes
        else:
            task, threshold = (
                cast(Any, schema.task_spec.kind),
                next((label.threshold for label in schema.label_columns), None),
            )
            classes = schema.class_names
        classes = () if task in ("multi_label", "segmentation") else classes
        return units_of(records, regression=task == "regression", threshold=threshold, classes=classes)

    def _same_or_new_test_set(
        self, test: Records | None, read_with: Schema | None, train: Records, schema: Schema | None
    ) -> Records | None:
        return test if test is not None or schema == read_with else self._test_set(schema, train, user_keys)

    def _load_by_position(self, request: DataRequest) -> FederatedData:
        """Under version 1 of the rules."""
        request, schema = replace(request, partition=self.partition(request.partition)), self.own_schema()
        train = self.training_records(schema, True)
        rule = legacy.user_rule(request.rules, table=self.tabular, ids_from_table=train.ids_from_table)
        train = _not_empty(train.usable(rule).with_users(rule), "data")
        test, notes = self._test_set(schema, train, rule), list(train.notes)
        hold_out, caveats = self._hold_out(len(train.user_ids), notes), [_NO_USERS] * (train.owners is None)
        if schema is None:
            options = replace(self.options(), tokenizer=request.tokenizer)
            found = infer(train, self._shaping(train, hold_out, request), test, options)
            schema, test = found.schema, test or self._test_set(found.schema, train, rule)
            notes += found.notes
            caveats += _inference_caveats(found)
        caveats += [INFERRED_TABLE] * schema.inferred
        caveats += [legacy.BY_POSITION, *[legacy.COLUMN_WIDE_PARSING] * self.tabular]
        examples, test_notes = encode(train, schema, notes), list(test.notes if test else ())
        held_out = None if test is None else encode(test, schema, test_notes)
        return federate(
            examples,
            schema.task_spec,
            request,
            test=held_out,
            test_fraction=self.test_fraction,
            hold_out=hold_out,
            notes=[
                *notes,
                *self.describe(train, schema, examples.y),
                *(f"Test set: {n}" for n in test_notes),
            ],
            caveats=caveats,
            schema=schema.as_json(),
        )

    def read(self, schema: dict[str, Any] | None, *, labelled: bool = True) -> Examples:
        """With `labelled`, records that cannot be trained on are left out. Without it, each is an example."""
        known = self.own_schema() if schema is None else parse_schema(schema, self.name)
        if known is None:
            raise InputError(
                "One party's data is prepared by a shared schema: set data.schema to a schema.json."
            )
        records = self.local_records(known, labelled)
        if labelled:
            records = records.usable(user_keys)
        return encode_locally(
            _not_empty(records, "data") if self.tabular else records, known, labelled=labelled
        )

    def local_records(self, schema: Schema, labelled: bool) -> Records:
        """One party's records, which need no user ids."""
        return self.training_records(schema, labelled)

    def options(self) -> InferenceOptions:
        names = [field.name for field in fields(InferenceOptions) if hasattr(self, field.name)]
        return InferenceOptions(**{name: getattr(self, name) for name in names})

    def _test_set(self, schema: Schema | None, train: Records, rule: UserRule) -> Records | None:
        """A user who also trains has the same number in both sets."""
        if (test := self.test_records(schema, train)) is None:
            return None
        test = _not_empty(
            test.usable(rule) if self.tabular else test.usable(rule).with_users(rule), "test set"
        )
        if not (train.has("user") and test.has("user")):
            return replace(test, owners=None)
        users = find_users(*test.spelt("user"), rule)
        numbers = {key: index for index, key in enumerate(train.user_ids)}
        if self.test_path and (shared := sum(key in numbers for key in users.ids)):
            test = test.noting(
                f"Check data.test_path: {shared:,} of its users also train, and their test rows are not protected."
            )
        owners = np.array([numbers.setdefault(key, len(numbers)) for key in users.ids], np.int64)
        return replace(test, owners=owners[users.owners] if (users.owners >= 0).all() else None)

    def _hold_out(self, users: int, notes: list[str]) -> HoldOut:
        if str(self.hold_out) != "auto" or not 0 < users < FEW_USERS:
            return "rows" if self.hold_out == "rows" else "users"
        if self.test_path is None and self.test_fraction:
            notes.append(
                f"With only {counted(users, 'user')}, rows of each are held out; data.hold_out changes that."
            )
        return "rows"

    def _shaping(self, train: Records, hold_out: HoldOut, request: DataRequest) -> np.ndarray:
        """A mask of the records that a schema is inferred from."""
        mask = np.full(len(train), not self.tabular)
        if self.tabular:
            share = 0 if self.test_path else self.test_fraction
            mask[split_rows(len(train), train.owners, share, hold_out, request)[0]] = True
        return mask


def _stated_tiers(records: Records, column: str | int | None) -> tuple[tuple[str, str], ...]:
    if column is None or records.owners is None:
        return ()
    spellings, codes = records.column(column)
    pairs = np.divmod(np.unique(records.owners * len(spellings) + codes), len(spellings))
    return tuple((records.user_ids[user], spellings[code]) for user, code in zip(*pairs, strict=True))


def _inference_caveats(found: Inferred) -> list[str]:
    caveat = (
        f"Preprocessing (the {' and the '.join(found.learnt)}) was inferred from the data without "
        "noise, outside the guarantee: review schema.json, and give a public one as data.schema."
    )
    return [caveat] if found.learnt else []


def _not_empty(records: Records, what: str) -> Records:
    complaint = f"The {what} holds no usable record: check its path and settings."
    require(len(records) > 0, " ".join([complaint, *records.notes]))
    return records
