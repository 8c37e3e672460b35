"""The preprocessing of arrays, images and text, as JSON that can be reviewed, published and given back."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any, Literal

from fedpriv.core.checks import between, positive
from fedpriv.core.components import parse
from fedpriv.core.errors import InputError, require
from fedpriv.core.task import TaskSpec
from fedpriv.data.files import MIB, existing, read_text
from fedpriv.data.preprocessing import subwords
from fedpriv.data.preprocessing.tokens import RESERVED, Unit

FORMAT = 1
MOST_CLASSES = 10_000
_MOST_BYTES = 64 * MIB


@dataclass(frozen=True)
class Schema:
    task: Literal["classification", "regression", "next_token"]
    input_shape: tuple[int, ...]
    """For text, the one length that examples are cut or padded to."""
    classes: tuple[str, ...] = ()
    targets: int = 1
    """Of a regression."""
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """Inputs become (x − mean) / std. Each holds one number, or one for every input value."""
    tokens: Unit | Literal["subword"] | None = None
    """`None` where the inputs are numbers."""
    vocabulary: tuple[str, ...] = ()
    tokenizer: str = dataclasses.field(default="", repr=False)
    """For subwords, in place of a vocabulary: a pretrained model's tokenizer.json."""

    def __post_init__(self) -> None:
        require(min(self.input_shape, default=0) > 0, "schema.input_shape must list sizes above 0.")
        between("schema.targets", self.targets, 1)
        for key, values in (("mean", self.mean), ("std", self.std)):
            require(
                len(values) in (1, math.prod(self.input_shape)) and all(map(math.isfinite, values)),
                f"schema.{key} must hold one finite number, or one for each input value.",
            )
        positive("schema.std", min(self.std))
        for key, names in (("classes", self.classes), ("vocabulary", self.vocabulary)):
            require(len(set(names)) == len(names), f"schema.{key} repeats an entry: list each once.")
        require(
            self.task != "classification" or 2 <= len(self.classes) <= MOST_CLASSES,
            f"schema.classes must list from 2 to {MOST_CLASSES:,} classes.",
        )
        if self.tokens or self.task == "next_token":
            require(
                bool(self.tokens and (self.tokenizer if self.tokens == "subword" else self.vocabulary))
                and len(self.input_shape) == 1,
                "A schema for text needs schema.tokens, schema.vocabulary and a length as input_shape.",
            )

    @property
    def task_spec(self) -> TaskSpec:
        ids = (*RESERVED, *self.vocabulary) if self.tokens else ()
        if self.tokens == "subword":
            ids = subwords.spellings(self.tokenizer)
        names = {"classification": self.classes, "regression": (), "next_token": ids}[self.task]
        return TaskSpec(self.task, self.input_shape, len(names) or self.targets, names, len(ids), bool(ids))

    def to_json(self, source: str) -> dict[str, Any]:
        """Fields at their defaults are left out."""
        values: dict[str, Any] = {"format": FORMAT, "source": source}
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) != field.default:
                values[field.name] = list(value) if isinstance(value, tuple) else value
        return values

    @classmethod
    def from_json(cls, values: Any, source: str) -> "Schema":
        require(
            isinstance(values, dict) and values.get("format") == FORMAT,
            f"The schema is not in format {FORMAT}, which this version reads: use a run's schema.json.",
        )
        fields = {key: value for key, value in values.items() if key not in ("format", "source")}
        require(
            values.get("source") == source,
            f"The schema is for data={values.get('source')}, not data={source}: change data or data.schema.",
        )
        return parse(cls, fields, "schema")

    @classmethod
    def from_file(cls, path: str, source: str) -> "Schema":
        try:
            values = json.loads(read_text(existing("data.schema", path), _MOST_BYTES))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"data.schema={path} is not JSON ({error}): start from a run's schema.json."
            ) from None
        return cls.from_json(values, source)
