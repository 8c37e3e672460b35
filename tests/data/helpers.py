"""Shortcuts for the tests of data sources."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

from fedpriv.core.randomness import PublicStream
from fedpriv.data import PARTITIONS, SOURCES
from fedpriv.data.base import DataRequest


def request(client=None, partition="auto", validation=None, seed=0):
    return DataRequest(
        client, PARTITIONS.build({"name": partition}), validation, PublicStream.from_seed(seed)
    )


def source(name, **keys):
    return SOURCES.build({"name": name} | {k: str(v) if isinstance(v, Path) else v for k, v in keys.items()})


def load(name, client=None, partition="auto", **keys):
    return source(name, **keys).load(request(client, partition))


def sizes(data):
    return data.clients.sizes(np.arange(data.clients.population)).tolist()


def of_client(data, client):
    block = data.clients.block(np.array([client]))
    return block.x[block.rows], block.y[block.rows]


def said(lines, words):
    return any(words in line for line in lines)


def write(path, content):
    """Bytes, text, or anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, bytes | str) else json.dumps(content)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def real(name):
    folder = os.environ.get("FEDPRIV_TEST_DATA")
    if not folder:
        pytest.skip("FEDPRIV_TEST_DATA does not name the folder of real data sets")
    return Path(folder) / name


def packed(content):
    """Without the time, which would give a test another name on each worker."""
    return gzip.compress(content, mtime=0)
