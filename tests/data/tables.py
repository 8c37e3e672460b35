"""A small clean table, and ways to write and load it."""

import csv
import io

import numpy as np

from fedpriv.core.randomness import PublicStream
from fedpriv.data import SOURCES
from fedpriv.data.base import DataRequest
from fedpriv.data.partitions import NaturalOrDirichlet

HEADER = ["user id", "age", "income", "city", "joined", "score", "outcome"]


def clean_rows():
    """25 users of three rows each, under the header."""
    rng = np.random.default_rng(0)
    cities = ["Zürich", "São Paulo", "New York", "Köln, Süd"]
    rows = [
        [
            str(1 + i // 3),
            str(rng.integers(18, 80)),
            f"{rng.uniform(300, 9000):.2f}",
            cities[i % 4],
            f"2023-{rng.integers(1, 13):02}-{rng.integers(1, 29):02}",
            f"{rng.normal(0, 2):.1f}",
            ["no", "yes"][rng.integers(2)],
        ]
        for i in range(75)
    ]
    return [list(HEADER), *rows]


def changed(name, change, *, every=1, rows=None):
    """With `change` applied to the column `name` in one of `every` rows."""
    rows = rows or clean_rows()
    for row in rows[1::every]:
        row[HEADER.index(name)] = change(row[HEADER.index(name)])
    return rows


def with_column(name, value):
    """With a further column that holds `value(i)` in row i."""
    header, *rows = clean_rows()
    return [[*header, name], *([*row, str(value(i))] for i, row in enumerate(rows))]


def as_text(rows, separator=",", end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, **dialect).writerows(rows)
    return text.getvalue()


def write(path, content):
    if isinstance(content, list):
        content = as_text(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def source(path, **settings):
    settings = {
        key: str(value) if key in ("schema", "test_path") else value for key, value in settings.items()
    }
    return SOURCES.build({"name": "table", "path": str(path), **settings})


def load(path, *, population=None, validation=None, **settings):
    request = DataRequest(population, NaturalOrDirichlet(), validation, PublicStream.from_seed(0))
    return source(path, **{"label": "outcome", "user": "user id", **settings}).load(request)


def result(data):
    """All that training and scoring see."""
    return data.task, data.clients.fingerprint(), data.held_out.x.tobytes(), data.held_out.y.tobytes()


def said(data):
    return "\n".join(data.notes)


def features(data):
    return {feature["column"]: feature for feature in data.schema["features"]}
