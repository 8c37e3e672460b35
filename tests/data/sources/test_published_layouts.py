"""Files as their publishers lay them out: splits in an archive, closing semicolons, databases, unspaced text."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fedpriv.core.errors import InputError
from fedpriv.data.preprocessing.tokens import UNKNOWN, split
from fedpriv.data.tabular.cells import read_cells
from tests.data.helpers import load, packed, request, said, source, write


def released(name, **keys):
    return source(name, **keys).load(replace(request(), rules=1))


def splits(path, inputs="{}_images", labels="{}_labels", rows=(("train", 30), ("val", 4), ("test", 7))):
    rng, arrays = np.random.default_rng(0), {}
    for name, count in rows:
        arrays[inputs.format(name)] = rng.integers(0, 256, (count, 6, 6), np.uint8)
        arrays[labels.format(name)] = (np.arange(count, dtype=np.uint8) % 2)[:, None]
    np.savez(path / "a.npz", **arrays)
    return path / "a.npz"


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ((), {}),
        ((), {"features": "images", "label": "labels"}),
        ((), {"features": "train_images", "label": "train_labels"}),
        (("X_{}", "y_{}"), {}),
        (("x_{}", "y_{}"), {"features": "x_train", "label": "y_train"}),
        (("{}_scan", "grade_{}"), {"features": "scan", "label": "grade"}),
    ],
)
def test_an_archives_own_splits_are_used(tmp_path, names, keys):
    data = load("npz", path=splits(tmp_path, *names), **keys)
    assert (data.clients.examples, len(data.held_out.y), data.task.outputs) == (30, 7, 2)
    assert said(data.notes, "test split is the test set") and said(data.notes, "Not used: the val split")


def test_the_scored_split_can_be_chosen_and_is_never_the_one_that_trains(tmp_path):
    path = splits(tmp_path)
    assert len(load("npz", path=path, test_split="val").held_out.y) == 4
    assert load("npz", path=path, test_split=None).private_held_out
    swapped = load("npz", path=path, features="test_images", label="test_labels")
    assert (swapped.clients.examples, len(swapped.held_out.y)) == (7, 4)
    for wrong in ("train", "dev"):
        with pytest.raises(InputError, match=f"data.test_split={wrong} is not a labelled split"):
            load("npz", path=path, test_split=wrong)


def test_new_rows_and_test_files_may_name_their_arrays_without_the_split(tmp_path):
    keys = {"features": "train_images", "label": "train_labels"}
    np.savez(tmp_path / "new.npz", images=np.zeros((3, 6, 6), np.uint8), labels=[0, 1, 0])
    data = load("npz", path=splits(tmp_path), test_path=tmp_path / "new.npz", **keys)
    assert len(data.held_out.y) == 3
    assert len(source("npz", path=tmp_path / "new.npz", **keys).read(data.schema, labelled=False).x) == 3


READINGS = [f"{user},{'Walk' if user % 2 else 'Sit'},{user / 8},{user + 0.25}" for user in range(1, 31)]


@pytest.mark.parametrize("header", ["", "user,act,x,z\n", "user,act,x,z;\n"])
@pytest.mark.parametrize("end", [";\n", ";\r\n", "; \n", ";;;\n"])
def test_a_semicolon_that_closes_each_row_changes_nothing(tmp_path, header, end):
    keys = {"names": ["user", "act", "x", "z"], "label": "act", "user": "user"}
    clean = load("table", path=write(tmp_path / "a.txt", "\n".join(READINGS)), **keys)
    data = load("table", path=write(tmp_path / "b.txt", header + end.join([*READINGS, ""])), **keys)
    assert (data.schema, data.clients.fingerprint()) == (clean.schema, clean.clients.fingerprint())
    assert said(data.notes, "end in a semicolon")


def test_the_slips_in_wisdms_raw_file_are_read(tmp_path):
    slips = "31,Sit,1.5,2.5,;\n32,Sit,1.5,3.5;33,Sit,1.5,4.5;\n34,Sit,1.5,;\n35,Sit,1.5,5.5\n"
    cells = read_cells(write(tmp_path / "a.txt", ";\n".join([*READINGS, slips])))
    assert cells.columns["column_4"].texts()[-5:] == ["2.5", "3.5", "4.5", "", "5.5"]


def test_other_semicolons_stay(tmp_path):
    code = read_cells(write(tmp_path / "a.csv", "n,line\n" + "".join(f"{n},return x;\n" for n in range(9))))
    assert set(code.columns["line"].texts()) == {"return x;"}
    separated = read_cells(write(tmp_path / "b.csv", "a;b;\n1,5;2;\n3,5;;\n4,5;6;\n"))
    assert separated.columns["b"].texts() == ["2", "", "6"]


@pytest.mark.parametrize("name", ["table", "text", "leaf", "npz", "images"])
def test_a_database_is_named_as_one(tmp_path, name):
    with closing(sqlite3.connect(tmp_path / "a.csv")) as database:
        database.execute("create table visits (age, label)")
    with pytest.raises(InputError, match=r"is an SQLite database.*export"):
        load(name, path=tmp_path / "a.csv")


def test_other_databases_and_packed_ones_are_named_too(tmp_path):
    with closing(sqlite3.connect(tmp_path / "tff")) as database:
        database.execute("create table examples (client_id, serialized_example_proto)")
    for content, message in {
        packed((tmp_path / "tff").read_bytes()): "TensorFlow Federated",
        b"checksumDUCK@\0\0\0": "DuckDB",
        b"\x89HDF\r\n\x1a\n\0\0": "HDF5",
    }.items():
        with pytest.raises(InputError, match=message):
            read_cells(write(tmp_path / "a", content))
    assert "duck" in read_cells(write(tmp_path / "a", "WEIGHED,DUCK\n1,2\n3,4\n")).columns


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("iPhone很好用。", ["iphone", "很", "好", "用", "。"]),
        ("猫はかわいい", ["猫", "はか", "かわ", "わい", "いい"]),
        ("ดีมาก", ["ดีม", "มา", "าก"]),
        ("हिन्दी अच्छी", ["हिन्दी", "अच्छी"]),
        ("L’été, déjà 좋은 영화", ["l'été", ",", "déjà", "좋은", "영화"]),
    ],
)
def test_every_script_is_cut_into_tokens_that_recur(text, tokens):
    assert split(text, "any_script") == tokens


@pytest.fixture
def reviews(tmp_path):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("这部电影那家餐厅朋友说"), 9)) + "棒糟"[n % 2] for n in range(200)]
    rows = [json.dumps({"text": text, "label": n % 2, "author": n // 4}) for n, text in enumerate(texts)]
    return {"path": write(tmp_path / "a.jsonl", "\n".join(rows)), "label": "label", "user": "author"}


def test_unspaced_texts_share_tokens_with_held_out_ones(reviews):
    data = load("text", **reviews)
    assert not (data.held_out.x == UNKNOWN).any() and not said(data.notes, "Check the")
    assert len({(row[9], label) for row, label in zip(data.held_out.x, data.held_out.y, strict=True)}) == 2


def test_words_stay_words_and_their_poor_fit_is_reported(reviews, caplog):
    data = load("text", **reviews, tokens="word", vocabulary_size=20)
    assert said(data.notes, "90% of the tokens are unknown") and said(data.notes, "have no spaces")
    assert (source("text", **reviews).read(data.schema).x[:, 1:] == 0).all()
    assert "90% of the tokens are unknown" in caplog.text


def test_a_run_of_release_one_reads_each_as_it_did(tmp_path, reviews):
    assert released("text", **reviews).schema["tokens"] == "word"
    archive = released("npz", path=splits(tmp_path), features="train_images", label="train_labels")
    assert archive.clients.examples == 24
    tweets = {"x": [["1", "Monday", "NO_QUERY", "ann", "good", "training"]] * 2, "y": [0, 1]}
    shard = write(tmp_path / "a.json", {"user_data": {"ann": tweets}})
    assert released("leaf", path=shard, test_fraction=0).schema["vocabulary"] == ["training"]
    table = write(tmp_path / "a.txt", ";\n".join(["user,act,x,z", *READINGS, ""]))
    assert not said(
        released("table", path=table, label="act", columns="x", separator="comma").notes, "semicolon"
    )
