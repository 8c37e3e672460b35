"""New rows, from a file or from Python, prepared as a run's training data was."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.core.errors import require
from fedpriv.data import SOURCES
from fedpriv.data.files import existing, files_under, plain_name
from fedpriv.data.preprocessing.records import Records, encode
from fedpriv.data.preprocessing.rows import encode_rows
from fedpriv.data.preprocessing.schemas import Schema
from fedpriv.data.sources import fashion
from fedpriv.data.sources.file_source import FileSource
from fedpriv.data.sources.images import image_files
from fedpriv.data.sources.in_memory import as_array
from fedpriv.data.sources.npz import channels_first
from fedpriv.data.sources.table import Table
from fedpriv.inference.stored import StoredRun
from fedpriv.runs.folder import SCHEMA

_PREPARED = ("python", "synthetic")
"""Sources with no preprocessing."""
_KEPT = {
    "text": ("format", "text", "label", "user", "names", "separator"),
    "npz": ("features",),
    "hub": ("features",),
}
"""The run's settings that say how to read a file of the kind that it trained on."""
_READING = {
    "table": ("names", "header", "sheet", "separator", "decimal", "date_order", "charset"),
    "text": ("format", "text", "names", "separator", "pattern", "folders"),
    "npz": ("features",),
    "hub": ("features", "split"),
}


@dataclass(frozen=True)
class Inputs:
    x: np.ndarray
    places: dict[str, list[Any]]
    """Columns that say where each row came from."""


def from_python(run: StoredRun, rows: Any) -> np.ndarray:
    if run.settings.name("data") == "table":
        return encode_rows(_stored_schema(run), rows)
    schema = _schema(run)
    if schema is not None and schema.tokens:
        texts = [] if isinstance(rows, Mapping) or not hasattr(rows, "__iter__") else list(rows)
        require(
            all(isinstance(text, str) for text in texts) and bool(texts),
            "This model reads text: give a list of one or more texts.",
        )
        return _encoded(run, schema, Records(texts))
    if isinstance(rows, np.ndarray) and rows.shape[1:] != run.task.input_shape:
        rows = channels_first(rows)
    return _encoded(run, schema, Records(as_array(rows, "The input")))


def from_file(run: StoredRun, path: Path, options: Mapping[str, Any], keep: str | None = None) -> Inputs:
    """`options` are `data.` keys, without that prefix. `keep` is a column of a table to pass through."""
    path, trained_on = existing("DATA", str(path)), run.settings.values["data"]
    schema = None if trained_on["name"] == "table" else _schema(run)
    name = _reader(run, schema, path)
    for key in options:
        known = ", ".join(f"data.{key}" for key in _READING.get(name, ())) or "no setting"
        require(
            key in _READING.get(name, ()), f"data.{key} does not say how to read {path}, which takes {known}."
        )
    alike = name == trained_on["name"] and (name != "text" or _alike(path, Path(str(trained_on.get("path")))))
    kept = {key: trained_on[key] for key in _KEPT.get(name, ()) if alike and key in trained_on}
    if name == "text" and "text" in trained_on:
        kept["text"] = trained_on["text"]
    source = SOURCES.build({**kept, **options, "name": name, "path": str(path)})
    if isinstance(source, Table):
        from fedpriv.data.sources.table_loading import read_new

        return Inputs(*read_new(source, _stored_schema(run), keep))
    require(keep is None, "--keep copies a column of a table, and this run did not train on one: remove it.")
    assert isinstance(source, FileSource)
    records = (
        source.training_records(schema, False)
        if name in ("npz", "hub")
        else source.records(path, schema, False)
    )
    require(len(records) > 0, f"{path} holds no examples: check the path.")
    places: dict[str, list[Any]] = {"row": list(range(1, len(records) + 1))}
    if name == "images":
        places = {"file": [str(file) for file in image_files(path)]}
    if isinstance(records.inputs, list):
        places["text"] = records.inputs
    return Inputs(_encoded(run, schema, records), places)


def _reader(run: StoredRun, schema: Schema | None, path: Path) -> str:
    """The source that reads `path`. Images and text may come in another form than they did in training."""
    trained_on = run.settings.name("data")
    suffixes = {plain_name(file).suffix.lower() for file in files_under(path)}
    own = {"leaf": {".json"}, "hub": {".parquet", ".arrow"}}
    if trained_on == "table" or suffixes & own.get(trained_on, set()):
        return trained_on
    if schema is not None and schema.tokens:
        return "text"
    pictures = schema is not None and len(schema.input_shape) == 3
    return "images" if pictures and path.suffix.lower() != ".npz" else "npz"


def _alike(path: Path, trained_on: Path) -> bool:
    suffix = plain_name(trained_on).suffix.lower()
    return not suffix or path.is_dir() or plain_name(path).suffix.lower() == suffix


def _stored_schema(run: StoredRun) -> dict[str, Any]:
    require(
        run.schema is not None,
        f"{run.folder} has no {SCHEMA}, so new rows cannot be prepared as the training data was: restore it.",
    )
    return run.schema or {}


def _schema(run: StoredRun) -> Schema | None:
    source, task = run.settings.name("data"), run.task
    if source in _PREPARED:
        return None
    if source.startswith("fashion_"):
        mean, std = 255 * fashion.MEAN, 255 * fashion.STD
        return Schema("classification", task.input_shape, task.class_names, mean=(mean,), std=(std,))
    return Schema.from_json(_stored_schema(run), source)


def _encoded(run: StoredRun, schema: Schema | None, records: Records) -> np.ndarray:
    if schema is not None:
        return encode(records, schema, labelled=False).x
    x, shape = as_array(records.inputs, "The input"), run.task.input_shape
    require(
        x.ndim > 0 and x.shape[1:] == shape,
        f"The input has shape {list(x.shape)}: give rows of shape {list(shape)}, as in training.",
    )
    return x if run.task.vocabulary else x.astype(np.float32, copy=False)
