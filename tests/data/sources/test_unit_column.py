"""`data.unit`, and the column of tiers."""

import json

import pytest

from fedpriv.core.errors import InputError
from tests.data import helpers
from tests.data.tables import source, write

ROWS = 'visitor,age,plan,y\n"1,234",30,a,no\nAnn,40,b,yes\n1234,50,a,yes\n?,60,b,no\n'
SCHEMA = {
    "format": 2,
    "source": "table",
    "label": {"column": "y", "classes": ["no", "yes"]},
    "features": [{"column": "age", "type": "number", "min": 0, "max": 100}],
}
TEXT = {
    "format": 2,
    "source": "text",
    "task": "next_token",
    "input_shape": [2],
    "tokens": "character",
    "vocabulary": ["a"],
}


def pattern(groups):
    return [groups.tolist().index(group) for group in groups]


@pytest.mark.parametrize("unit", ["Visitor", 1])
def test_rows_of_one_person_are_one_group_and_the_column_is_no_feature(unit, file):
    table = source(write(file, ROWS), label="y", unit=unit)
    records = table.training_records(None, True)
    assert (pattern(records.groups), records.group_name, records.roles.inputs) == (
        [0, 1, 0],
        "visitor",
        ("age", "plan"),
    )
    assert helpers.said(records.notes, "Dropped 1 of 4 records with no")
    assert table.read(SCHEMA).groups.tolist() == records.groups.tolist()
    assert len(table.read(SCHEMA, labelled=False).x) == 4
    assert source(file).read(SCHEMA).groups is None


@pytest.mark.parametrize(
    ("unit", "message"), [("age", "the label or a feature"), ("y", "the label"), ("ward", "not a column")]
)
def test_a_wrong_column_is_refused(unit, message, file):
    with pytest.raises(InputError, match=f"data.unit names.*{message}"):
        source(write(file, ROWS), unit=unit).read(SCHEMA)


def test_the_column_of_tiers_is_read_beside_the_features(file):
    for name, keys in (("table", {}), ("text", {"text": "age"})):
        chosen = helpers.source(name, path=write(file, ROWS), label="y", unit="visitor", **keys)
        spellings, codes = chosen.with_tier_column("Plan").training_records(None, True).column("Plan")
        assert [spellings[code] for code in codes] == ["a", "b", "a"]
    assert source(file, label="y").with_tier_column("plan").training_records(None, True).roles.inputs == (
        "visitor",
        "age",
    )


def test_the_windows_of_a_text_are_one_group(tmp_path):
    lines = [{"text": text, "by": by} for text, by in (("aaaaa", "x"), ("aa", "y"), ("aaa", "X"))]
    path = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, lines)))
    assert pattern(helpers.source("text", path=path).read(TEXT).groups) == [0, 0, 0, 3, 4, 4]
    assert pattern(helpers.source("text", path=path, unit="by").read(TEXT).groups) == [0, 0, 0, 3, 0, 0]
    assert helpers.source("text", path=path).training_records(None, True).group_name == "text"
