"""What a given schema declares: its task, and what it has cost."""

import math
from typing import Any

from fedpriv.core.task import TaskSpec
from fedpriv.data.preprocessing.schema import Schema, read_schema

INFERRED_TABLE = (
    "The table's schema (columns, ranges, scales, categories and classes) was inferred from private rows "
    "without noise, and is outside the guarantee; a data.schema written from public knowledge avoids that."
)
_SEEDED = (
    "The schema comes from the statistics of a seeded experiment, which has no guarantee: whoever knows its seed "
    "can remove the noise."
)


def declared_task(source: dict[str, Any]) -> tuple[TaskSpec, dict[str, Any]]:
    """From the `data` settings: the task, and the schema as JSON."""
    schema = read_schema(source["schema"], source["name"])
    return schema.task_spec, schema.as_json()


def declared_caveats(source: dict[str, Any]) -> list[str]:
    """Of the schema that the `data` settings give, if any."""
    if not source.get("schema"):
        return []
    schema = read_schema(source["schema"], source["name"])
    return [*cost_caveats(schema), *[INFERRED_TABLE] * schema.inferred]


def cost_caveats(schema: Schema) -> list[str]:
    return [
        _SEEDED
        if cost.experiment
        else "The schema comes from earlier private statistics, which spent "
        f"ε = {math.ceil(cost.epsilon * 100) / 100:g}, δ = {cost.delta:g} for each {cost.terms or cost.unit}. "
        "For anyone who is in both, that adds to this run's ε and δ. Where the two differ in unit, observer or "
        "adjacency, the sum holds only on the weaker terms."
        for cost in schema.cost
    ]
