"""The public description of a table: everything that turns a row into a model's input and target."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedpriv.core.errors import InputError, require
from fedpriv.core.task import TaskSpec
from fedpriv.data.tabular import limits
from fedpriv.data.tabular.dates import read_dates
from fedpriv.data.tabular.decoding import to_utf8
from fedpriv.data.tabular.files import read_bytes
from fedpriv.data.tabular.libraries import pa
from fedpriv.data.tabular.words import category_key, column_key, listed

FORMAT = 1
BINS = 16
"""How many ids stand for a number under `encoding: ids`, unless the schema gives `edges`."""


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


Text = Annotated[str, BeforeValidator(_text)]
Name = Annotated[
    str, BeforeValidator(lambda value: column_key(value) if isinstance(value, str | int) else value)
]
Scale = Annotated[float, Field(gt=0)]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Category(_Model):
    column: Name
    type: Literal["category"]
    categories: tuple[Text, ...] = Field(min_length=1)
    missing: tuple[Text, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_distinct([category_key(text) for text in self.categories])
        return self

    def width(self, encoding: str) -> int:
        return len(self.categories) + (encoding == "ids")


class Measure(_Model):
    """A number or a date: clipped to [min, max], less `center`, over `scale` (in days, for a date)."""

    column: Name
    type: Literal["number", "date"]
    min: float | str
    max: float | str
    center: float | str | None = None
    scale: Scale | None = None
    flag_missing: bool = False
    edges: tuple[float | str, ...] | None = None
    missing: tuple[Text, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        low, high, _, _ = self.scaling()
        if not low < high:
            raise ValueError("min must be below max")
        if any(a >= b for a, b in pairwise(self.cuts())):
            raise ValueError("edges must rise")
        return self

    def scaling(self) -> tuple[float, float, float, float]:
        """Low, high, center and scale. By default the range becomes −2 to 2."""
        low, high = self._number(self.min), self._number(self.max)
        center = (low + high) / 2 if self.center is None else self._number(self.center)
        return low, high, center, self.scale or (high - low) / 4

    def cuts(self) -> np.ndarray:
        if self.edges is not None:
            return np.array([self._number(edge) for edge in self.edges])
        return np.linspace(*self.scaling()[:2], BINS + 1)[1:-1]

    def width(self, encoding: str) -> int:
        return len(self.cuts()) + 2 if encoding == "ids" else 1 + self.flag_missing

    def _number(self, value: float | str) -> float:
        number = read_dates(pa.array([str(value)]))[0] if self.type == "date" else float(value)
        if not np.isfinite(number) or (self.type == "date" and not str(value)[:4].isdigit()):
            raise ValueError(
                f"{value} is not a {'date such as 2024-01-31' if self.type == 'date' else 'number'}"
            )
        return float(number)


Feature = Category | Measure


class Label(_Model):
    """One of `classes`; class 1 from `threshold` up; or, for regression, less `center` and over `scale`."""

    column: Name
    classes: tuple[Text, ...] | None = Field(default=None, min_length=2, max_length=limits.CLASSES)
    threshold: float | None = None
    center: float = 0.0
    scale: Scale | None = None
    missing: tuple[Text, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None for value in (self.classes, self.threshold, self.scale)) != 1:
            raise ValueError("give exactly one of classes, threshold and scale (for regression)")
        _check_distinct([category_key(text) for text in self.classes or ()])
        return self

    @property
    def unit(self) -> tuple[float, float]:
        return (0.0, 1.0) if self.scale is None else (self.center, self.scale)

    @property
    def class_names(self) -> tuple[str, ...]:
        if self.threshold is not None:
            return f"{self.column} < {self.threshold:.12g}", f"{self.column} >= {self.threshold:.12g}"
        return self.classes or ()


class Schema(_Model):
    format: int
    source: str
    inferred: bool = False
    """Whether it came from private rows. Saving it and passing it back does not make it public."""
    encoding: Literal["onehot", "ids"] = "onehot"
    user: Name | None = None
    names: tuple[Name, ...] = ()
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["day_first", "month_first"] | None = None
    label: Label
    features: tuple[Annotated[Feature, Field(discriminator="type")], ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_distinct([*self.inputs, self.label.column, *([self.user] if self.user else [])])
        return self

    @property
    def inputs(self) -> list[str]:
        return [feature.column for feature in self.features]

    @property
    def width(self) -> int:
        """The count of one-hot features, or of ids."""
        return sum(feature.width(self.encoding) for feature in self.features)

    def task(self) -> TaskSpec:
        names, ids = self.label.class_names, self.encoding == "ids"
        return TaskSpec(
            "classification" if names else "regression",
            (len(self.features) if ids else self.width,),
            len(names) or 1,
            names,
            vocabulary=self.width if ids else 0,
        )

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


def parse_schema(values: Any, origin: str = "The schema") -> Schema:
    require(
        isinstance(values, Mapping) and values.get("source") == "table",
        f"{origin} does not describe a table: it needs `source: table`, `format: {FORMAT}`, "
        "`label` and `features`.",
    )
    require(
        str(values.get("format")) == str(FORMAT),
        f"{origin} has format {values.get('format')}, and this version reads format {FORMAT}: "
        "correct it, or upgrade fedpriv.",
    )
    try:
        return Schema.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = [str(part) for part in first["loc"]]
        if place[:1] == ["features"] and len(place) > 1:
            place = [f"feature {int(place[1]) + 1}", *place[3:4]]
        cause = (
            first["msg"]
            .removeprefix("Value error, ")
            .replace("Extra inputs are not permitted", "no such key")
        )
        raise InputError(f"{', '.join([origin, *place])}: {cause}. Correct the schema.") from None


def read_schema(path: str) -> Schema:
    """From JSON or YAML. YAML's words stay text, so that the category `no` does not become `false`."""
    file = Path(path).expanduser()
    require(file.is_file(), f"data.schema={path} is not a file: give a JSON or YAML file.")
    data = read_bytes(file)
    require(
        len(data) <= limits.SCHEMA_BYTES, f"data.schema={path} is too large for a schema: check the path."
    )
    text = to_utf8(data, file.name)[0].decode()
    try:
        try:
            values = json.loads(text)
        except json.JSONDecodeError:
            values = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"data.schema={path} is neither JSON nor YAML ({cause}): correct it.") from None
    return parse_schema(values, file.name)


class _TextLoader(yaml.BaseLoader):
    """Builds only text, lists and mappings. A key set to `null` is left out."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is given twice near line {node.start_mark.line + 1}")
        return {key: value for key, value in mapping.items() if value not in ("null", "~", "")}


def _check_distinct(keys: list[str]) -> None:
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"{listed(twice)} is listed twice, letter case and spacing aside")
