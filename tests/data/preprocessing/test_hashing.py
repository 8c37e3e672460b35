import pytest

from fedpriv.core.errors import InputError
from fedpriv.data.preprocessing.encode import encode
from fedpriv.data.preprocessing.hashing import bucket
from fedpriv.data.preprocessing.records import Records, objects
from fedpriv.data.preprocessing.schema_files import parse_schema
from fedpriv.data.preprocessing.table_records import python_records
from tests.data.tables import source, write


def hashed(*keys):
    return {"buckets": 1024, "kept": [bucket(key, 1024) for key in keys]}


CITY = {"column": "city", "type": "category", "categories": ["Oslo"], "hashed": hashed("rome"), "other": 2}
TABLE = {
    "format": 2,
    "source": "table",
    "label": {"column": "y", "classes": ["no"], "hashed": hashed("yes")},
    "features": [CITY],
}


def test_a_bucket_never_changes_since_schemas_store_it():
    assert bucket("yes", 2**20) == 555666


def test_categories_and_classes_by_bucket(file):
    table = source(write(file, "city,y\noslo,no\nROME.,Yes\nLima,yes\n?,no\nOslo,maybe\n"))
    found, other = table.read(TABLE), bucket("lima", 2)
    assert found.x.tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1 - other, other], [0, 0, 0, 0]]
    assert found.y.tolist() == [0, 1, 1, 0]
    assert table.read(TABLE | {"encoding": "ids"}).x.tolist() == [[1], [2], [3 + other], [0]]
    schema = parse_schema(parse_schema(TABLE, "table").as_json(), "table")
    assert schema.task_spec.class_names == ("no", f"class #{bucket('yes', 1024)}")
    new = encode(python_records({"city": ["Rome"]}, schema), schema, [], labelled=False)
    assert new.x.tolist() == [[0, 1, 0, 0]]


def test_a_vocabulary_and_classes_by_bucket():
    values = {"format": 2, "source": "text", "task": "classification", "input_shape": [4], "tokens": "word"}
    values |= {"hashed_vocabulary": hashed("good", "bad"), "hashed_classes": hashed("neg", "pos")}
    schema = parse_schema(values, "text")
    found = encode(Records(["Bad, good", "so"], objects(["POS", "neg"])), schema, [])
    assert (found.x.tolist(), found.y.tolist()) == ([[4, 1, 3, 0], [1, 0, 0, 0]], [1, 0])
    assert (schema.task_spec.vocabulary, schema.task_spec.outputs) == (5, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": [CITY | {"hashed": {"buckets": 4, "kept": [4]}}]}, "below buckets"),
        ({"features": [CITY | {"hashed": {"buckets": 4, "kept": [1, 1]}}]}, "listed twice"),
        ({"features": [{"column": "city", "type": "category"}]}, "one or more"),
        ({"label": {"column": "y", "hashed": hashed("yes")}}, "classes must list 2"),
    ],
)
def test_a_bad_entry_is_named(change, message):
    with pytest.raises(InputError, match=message):
        parse_schema(TABLE | change, "table")
