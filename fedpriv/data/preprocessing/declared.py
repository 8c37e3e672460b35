"""The task that a public schema declares."""

from typing import Any

from fedpriv.core.task import TaskSpec
from fedpriv.data.preprocessing.schema import read_schema


def declared_task(source: dict[str, Any]) -> tuple[TaskSpec, dict[str, Any]]:
    """From the `data` settings: the task, and the schema as JSON."""
    schema = read_schema(source["schema"], source["name"])
    return schema.task_spec, schema.as_json()
