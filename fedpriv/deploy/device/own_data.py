"""A device's own examples, in the shapes that the client step wants."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.core.errors import require
from fedpriv.data.base import ClientBlock, Examples

PREPARED = "prepared"
"""In place of a `data` source: a file of examples as a simulation prepared them, which the demo hands out."""
_BY_NAME = ("unit", "user", "columns", "exclude")
"""The owner's settings that refer to columns."""


@dataclass(frozen=True)
class OwnClient:
    """Whatever number the server gives this device, the examples are its own."""

    held: Examples
    population: int

    @property
    def examples(self) -> int:
        return len(self.held.y)

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return np.full(len(clients), self.examples)

    def block(self, clients: np.ndarray) -> ClientBlock:
        held = self.held
        return ClientBlock(
            clients, self.sizes(clients), np.arange(self.examples), held.x, held.y, groups=held.groups
        )

    def fingerprint(self) -> str:
        raise AssertionError("Nothing derived from a device's data is stored or sent.")


def read_own(source: dict[str, Any], schema: dict[str, Any] | None) -> Examples:
    if source["name"] == PREPARED:
        with np.load(Path(source["path"]), allow_pickle=False) as arrays:
            return Examples(arrays["x"], arrays["y"], groups=arrays.get("groups"))
    from fedpriv.data import SOURCES

    if schema is not None and source.get("unit") is not None:
        schema = _without_names(schema)
    return _grouped(source, SOURCES.build(source).read(schema))


def read_records(source: dict[str, Any], columns: dict[str, Any]) -> Examples:
    """Raw records as `x`, for private statistics. `columns` are the server's settings, and the owner's come first."""
    from fedpriv.config.compose import compose
    from fedpriv.data import SOURCES
    from fedpriv.data.user_ids import user_keys

    usual = compose([f"data={source['name']}"])["data"]
    given = {key: value for key, value in columns.items() if key in usual and source[key] == usual[key]}
    if any(source.get(key) != usual.get(key) for key in _BY_NAME):
        given = _without_names(given)
    reader: Any = SOURCES.build(source | given)
    records = reader.training_records(None, True).usable(user_keys)
    return _grouped(source, Examples(records, np.zeros(len(records), np.int64), groups=records.groups))


def _without_names(given: dict[str, Any]) -> dict[str, Any]:
    """A server that named the columns could make the owner's `unit` mean a row's id, and so split every group."""
    return {key: value for key, value in given.items() if key != "names"}


def _grouped(source: dict[str, Any], examples: Examples) -> Examples:
    require(
        source.get("unit") is None or examples.groups is not None,
        f"data.unit={source.get('unit')} does not group the rows of this data: name one of its columns, or remove it.",
    )
    return examples
