"""Reads a schema that a user or a server gave, and names what is wrong with it."""

import json
from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import ValidationError

from fedpriv.core.components import unknown_setting
from fedpriv.core.errors import InputError, require
from fedpriv.data.files import MIB, existing, read_text
from fedpriv.data.preprocessing.schema import FORMAT, Schema

_MOST_BYTES = 64 * MIB


def parse_schema(values: Any, source: str, origin: str = "The schema") -> Schema:
    require(isinstance(values, Mapping), f"{origin} is not a schema: start from a run's schema.json.")
    require(
        str(values.get("format")) in ("1", "2"),
        f"{origin} has format {values.get('format')}, and this version reads formats 1 to {FORMAT}: "
        "correct it, or upgrade fedpriv.",
    )
    require(
        values.get("source") == source,
        f"{origin} is for data={values.get('source')}, not data={source}: change data, or its `source`.",
    )
    for key in values.keys() - Schema.model_fields.keys():
        raise unknown_setting(f"schema.{key}", [f"schema.{known}" for known in Schema.model_fields])
    try:
        return Schema.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = [str(part) for part in first["loc"]]
        if place[:1] == ["features"] and len(place) > 1:
            place = [f"feature {int(place[1]) + 1}", *place[3:4]]
        cause = first["msg"].removeprefix("Value error, ")
        cause = "no such key" if first["type"] == "extra_forbidden" else cause
        raise InputError(f"{', '.join([origin, *place])}: {cause}. Correct the schema.") from None


def read_schema(path: str, source: str) -> Schema:
    """From JSON or YAML. YAML's words stay text, so that the category `no` does not become `false`."""
    file = existing("data.schema", path)
    text = read_text(file, _MOST_BYTES)
    try:
        try:
            values = json.loads(text)
        except json.JSONDecodeError:
            values = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"data.schema={path} is neither JSON nor YAML ({cause}): correct it.") from None
    return parse_schema(values, source, file.name)


class _TextLoader(yaml.BaseLoader):
    """Builds only text, lists and mappings. A key set to `null` is left out."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is given twice near line {node.start_mark.line + 1}")
        return {key: value for key, value in mapping.items() if value not in ("null", "~", "")}
