"""The task that a public schema declares."""

from typing import Any

from fedpriv.core.task import TaskSpec


def declared_task(source: dict[str, Any]) -> tuple[TaskSpec, dict[str, Any]]:
    """From the `data` settings: the task, and the schema as JSON."""
    if source["name"] == "table":
        from fedpriv.data.preprocessing.table_schema import read_schema

        table = read_schema(source["schema"])
        task, schema = table.task(), table.as_json()
    else:
        from fedpriv.data.preprocessing.schemas import Schema

        other = Schema.from_file(source["schema"], source["name"])
        task, schema = other.task_spec, other.to_json(source["name"])
    return task, schema
