"""The `npz` source, and through it the schemas and the cleaning that the file sources share."""

import json

import numpy as np
import pytest

from fedpriv.core.errors import InputError
from fedpriv.data import files
from tests.data.helpers import load, said, sizes, source, write

X = np.random.default_rng(0).normal([5, -300, 2], [1, 50, 0], (40, 3))
Y = np.array([2, 10, 10, 2] * 10)
USERS = np.arange(40) // 4


@pytest.fixture
def archive(tmp_path):
    def save(name="data.npz", **arrays):
        np.savez(tmp_path / name, **({"x": X, "y": Y, "user": USERS} | arrays))
        return tmp_path / name

    return save


def test_users_classes_and_scale_are_inferred_and_declared(archive):
    data = load("npz", path=archive())
    assert sizes(data) == [4] * 7
    assert data.task.class_names == ("2", "10")
    training = data.clients.x[data.clients.order]
    assert np.allclose(training.mean(axis=0), 0, atol=1e-5)
    assert np.allclose(training.std(axis=0), [1, 1, 0], atol=1e-5)
    assert said(data.caveats, "label set and the inputs' mean")


def test_an_inferred_schema_is_accepted_back_and_then_nothing_is_inferred(archive, tmp_path):
    first = load("npz", path=archive())
    second = load("npz", path=archive(), schema=write(tmp_path / "schema.json", first.schema))
    assert (first.schema["format"], first.schema["source"]) == (1, "npz")
    assert (second.schema, second.task) == (first.schema, first.task)
    assert second.clients.fingerprint() == first.clients.fingerprint()
    assert not said(second.caveats, "inferred")


def test_a_device_and_a_prediction_prepare_rows_as_the_run_did(archive, tmp_path):
    data = load("npz", path=archive())
    schema = json.loads(json.dumps(data.schema))
    own = source("npz", path=archive("own.npz", x=X[1:3], y=Y[1:3], user=USERS[1:3])).read(schema)
    assert np.array_equal(own.x, data.clients.x[1:3])
    assert own.y.tolist() == [1, 1]
    np.savez(tmp_path / "new.npz", x=X[:1])
    new = source("npz", path=tmp_path / "new.npz").read(schema, labelled=False)
    assert np.array_equal(new.x, data.clients.x[:1])
    assert len(new.y) == 0
    with pytest.raises(InputError, match=r"data\.schema"):
        source("npz", path=archive()).read(None)


def test_one_person_is_never_two_users(archive):
    names = ["Ann Lee", " ann  lee", "ANNLEE", "Ann\u00a0Lee\u200b", "7", "007", "7.0", "Bo", "", "NA"]
    data = load("npz", path=archive(user=np.array(names * 4)), test_fraction=0)
    assert sorted(sizes(data)) == [4, 12, 16]
    assert said(data.notes, "Merged 5 other spellings")
    assert said(data.notes, "Dropped 8 of 40 records with no user")


def test_rows_with_nan_are_dropped_and_counted(archive):
    x, y = X.copy(), Y.astype(float)
    x[0, 1], y[1] = np.inf, np.nan
    data = load("npz", path=archive(x=x, y=y), test_fraction=0)
    assert data.clients.examples == 38
    assert said(data.notes, "1 of 40 records with a NaN")
    assert said(data.notes, "1 of 39 records with no label")


def test_fractional_labels_are_a_regression(archive):
    data = load("npz", path=archive(y=X[:, :2]), mean=0, std=2)
    assert (data.task.kind, data.task.outputs, data.clients.y.dtype) == ("regression", 2, np.float32)
    assert np.allclose(data.clients.x, X / 2)
    assert not said(data.caveats, "inferred")


def test_split_arrays_of_images_without_users(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (40, 8, 6, 3), np.uint8)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=Y[:, None], x_test=images[:5], y_test=Y[:5, None])
    data = load("npz", 4, path=tmp_path / "a.npz")
    assert (data.task.input_shape, data.clients.examples, len(data.held_out.y)) == ((3, 8, 6), 40, 5)
    assert data.artificial and not data.private_held_out


def test_a_test_file_shares_the_numbering_of_users(archive):
    test = archive("test.npz", x=X[:2], y=Y[:2], user=np.array(["3", "stranger"]))
    assert load("npz", path=archive(), test_path=test).held_out.owners.tolist() == [3, 10]


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("the archive was unpickled",)


@pytest.mark.parametrize(
    ("arrays", "keys", "message"),
    [
        ({"y": np.array([Tripwire()] * 40)}, {}, "cannot be read"),
        ({}, {"label": "target"}, "set data.label to one of x, y, user"),
        ({}, {"user": "person"}, "set data.user"),
        ({"y": Y[:-1]}, {}, "for 40 inputs"),
        ({"y": Y * 0}, {}, "1 distinct"),
        ({"y": np.eye(2)[Y % 4 // 2]}, {"task": "classification"}, "one-hot"),
        ({"y": np.array(["a", "b"] * 20)}, {"task": "regression"}, "needs numbers"),
        ({"x": X * np.nan}, {}, "no usable record"),
        ({"x": np.array(["text"] * 40)}, {}, "data=text"),
        ({}, {"shape": [2, 2]}, "data.shape"),
        ({}, {"mean": 1}, "data.std"),
    ],
)
def test_bad_archives_are_refused(archive, arrays, keys, message):
    with pytest.raises(InputError, match=message):
        load("npz", path=archive(**arrays), **keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "formats 1 to 2"),
        ({"source": "text"}, "for data=text"),
        ({"classes": ["4", "3"]}, "No training record fits the schema"),
        ({"classes": ["2", "2"]}, "listed twice"),
        ({"std": [0]}, "std, 0: Input should be greater"),
        ({"mean": [1, 2]}, "mean must hold"),
        ({"input_shape": [4], "mean": [0], "std": [1]}, "shape"),
        ({"clases": []}, "did you mean schema.classes"),
    ],
)
def test_bad_schemas_are_refused(archive, tmp_path, change, message):
    schema = write(tmp_path / "schema.json", load("npz", path=archive()).schema | change)
    with pytest.raises(InputError, match=message):
        load("npz", path=archive(), schema=schema)


def test_missing_foreign_and_oversized_files_are_refused(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_ARRAY_BYTES", 1000)
    cases = {
        None: "data.path is missing",
        tmp_path / "absent": "does not exist",
        write(tmp_path / "a.csv", "a,b"): "not an .npz",
        archive(): "past the limit",
    }
    for path, message in cases.items():
        with pytest.raises(InputError, match=message):
            load("npz", path=path)


def test_a_record_whose_class_the_schema_lacks_is_left_out_by_itself(archive, tmp_path):
    whole = load("npz", path=archive())
    schema = write(tmp_path / "schema.json", whole.schema | {"classes": ["2", "3"]})
    data = load("npz", path=archive(), schema=schema)
    assert data.clients.population == whole.clients.population
    assert data.clients.examples == np.count_nonzero(whole.clients.y[whole.clients.order] == 0)
    assert said(data.notes, "does not fit the schema, such as '10'")
