import gzip
import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.core.errors import InputError
from fedpriv.core.task import NO_TARGET, PADDING
from fedpriv.data.preprocessing.tokens import START, UNKNOWN, VocabularyEncoder
from fedpriv.data.sources import text
from tests.data.helpers import load, of_client, real, said, sizes, source, write

load_all = partial(load, "text", test_fraction=0)
ROWS = [("Ann", "Good café", "pos"), ("bo", "bad, bad", "neg"), (" ANN ", "isn't bad", "Pos ")]
CSV = "User,Text,Label\n" + "".join(f'{user},"{words}",{label}\n' for user, words, label in ROWS)
FORMS = {
    "a.csv.gz": gzip.compress(CSV.encode()),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "a.txt": "user\ttext\tlabel\n" + "".join("\t".join(row) + "\n" for row in ROWS),
    "a.jsonl": "\n\n".join(json.dumps({"user": u, "Text": t, "label": c}) for u, t, c in ROWS).encode(
        "utf-16"
    ),
}


def spoken(data, client):
    rows = of_client(data, client)[1]
    return ["".join(data.task.class_names[token] for token in row if token >= 0) for row in rows]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_labelled_text_gives_the_same_examples(tmp_path, name):
    data = load_all(path=write(tmp_path / name, FORMS[name]), user="user", label="label", length=3)
    assert data.schema["vocabulary"] == [",", "bad", "café", "good", "isn't"]
    assert (data.task.class_names, data.task.vocabulary, data.task.sequence) == (("neg", "pos"), 8, True)
    assert [part.tolist() for part in of_client(data, 0)] == [[[6, 5, PADDING], [7, 4, PADDING]], [1, 1]]
    assert sizes(data) == [2, 1]
    assert said(data.caveats, "label set and the vocabulary")


def test_a_schema_fixes_the_vocabulary_for_runs_devices_and_predictions(tmp_path):
    schema = {"format": 1, "source": "text", "task": "classification", "input_shape": [2]}
    schema |= {"classes": ["POS", "NEG"], "tokens": "word", "vocabulary": ["bad"]}
    keys = {"path": write(tmp_path / "a.csv", CSV), "label": "label", "user": "user"}
    data = load_all(schema=write(tmp_path / "schema.json", schema), **keys)
    assert (data.schema, data.caveats) == (schema, ())
    own = source("text", **keys).read(schema)
    assert own.x.tolist() == data.clients.x.tolist() == [[UNKNOWN, UNKNOWN], [3, UNKNOWN], [UNKNOWN, 3]]
    assert own.y.tolist() == [0, 1, 0]
    new = source("text", path=write(tmp_path / "new.txt", "Note: BAD\nNote: x\n")).read(
        schema, labelled=False
    )
    assert new.x.shape == (2, 2)


def test_a_script_is_split_by_speaker(tmp_path):
    script = (
        "First Man:\nHear me:\nnow.\n\nALL:\nSpeak.\n\nALL:\n\n\nFIRST  MAN:\nNo.\n\nAll:\nYes.\n\nAll:\nSo"
    )
    data = load_all(path=write(tmp_path / "play.txt", script.replace("\n", "\r\n")))
    assert [spoken(data, client) for client in range(2)] == [
        ["Speak.", "Yes.", "So"],
        ["Hear me:\nnow.", "No."],
    ]
    assert said(data.notes, "Dropped 1 of 6 records with no text")


def test_a_chat_log_changes_speaker_on_any_line(tmp_path):
    path = write(tmp_path / "chat.txt", "Ann: hi\nBo: hello\nthere\nbot: beep\nann: bye\n")
    data = load_all(path=path, drop_users=["BOT"])
    assert [spoken(data, client) for client in range(2)] == [["hi", "bye"], ["hello\nthere"]]
    assert data.clients.population == 2


def test_entries_of_a_folder_are_users_or_classes(tmp_path):
    for name in ("ann/1.txt", "ann/old/2.txt", "Bo.txt", "README.txt", ".hidden.txt", "photo.png"):
        write(tmp_path / name, "one\ntwo\n")
    assert sizes(load_all(path=tmp_path)) == [4, 2]
    by_class = load_all(path=tmp_path, folders="classes")
    assert (by_class.task.class_names, by_class.clients.y.tolist()) == (("ann", "Bo"), [1, 0, 0])
    assert said(by_class.notes, "Not read: README.txt, photo.png")
    assert load_all(path=tmp_path, folders="none", pattern="[12].txt").clients.examples == 4


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.text("abc?", max_size=12), max_size=5), st.integers(1, 5))
def test_each_known_token_is_a_target_once_and_follows_its_input(texts, length):
    x, y, origins = VocabularyEncoder("abc", "character", length).windows(texts)
    for index, words in enumerate(texts):
        ids = [{"a": 3, "b": 4, "c": 5, "?": UNKNOWN}[letter] for letter in words]
        padding = -len(ids) % length
        assert x[origins == index].ravel().tolist() == [START, *ids][:-1] + [PADDING] * padding
        targets = [NO_TARGET if token == UNKNOWN else token for token in ids]
        assert y[origins == index].ravel().tolist() == targets + [NO_TARGET] * padding


def test_a_prompt_keeps_its_last_tokens(tmp_path):
    schema = load_all(path=write(tmp_path / "a.txt", "aab\nbc\n"), length=3, vocabulary_size=2).schema
    prompts = source("text", path=write(tmp_path / "b.txt", "a\nbbcab\n")).read(schema, labelled=False)
    assert prompts.x.tolist() == [[START, 3, PADDING], [UNKNOWN, 3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.txt", "\n \n", {}, "no usable record"),
        ("a.txt", b"\x89PNG\0\0", {}, "not text"),
        ("a.txt", "word\n" * 300, {}, "past the limit"),
        ("a.txt", "one\ntwo", {"task": "classification"}, "set data.label"),
        ("a.txt", "one\ntwo", {"format": "lines", "user": "id"}, "has no columns"),
        ("a.csv", CSV, {"label": "lable"}, "did you mean label"),
        ("a.jsonl", '{"text": "a"}\n[1]', {}, "line 2 is not a JSON object"),
        ("a.jsonl", '{"body": "a"}', {}, "data.text=text is not a field"),
        ("a.jsonl", '{"text": "a", "by": {"id": 1}}', {"user": "by"}, "Check data.user"),
    ],
)
def test_bad_files_are_refused(tmp_path, monkeypatch, name, content, keys, message):
    monkeypatch.setattr(text, "MOST_TEXT", 1000)
    with pytest.raises(InputError, match=message):
        load_all(path=write(tmp_path / name, content), **keys)


def test_shakespeare_by_role():
    data = load_all(path=real("shakespeare/tinyshakespeare.txt.gz"))
    assert said(data.notes, "Dropped 125 of 7,222")
    assert data.clients.population == 302  # Ten of them have only empty speeches.
    keys = {"text": "dialogue", "user": "character", "drop_users": ["[stage direction]"]}
    assert load_all(path=real("shakespeare/plays"), **keys).clients.examples == 15_641


def test_sentiment_sentences_with_stray_quotation_marks():
    data = load_all(path=real("sentiment_sentences"), names=["text", "label"], label="label")
    assert sizes(data) == [1000] * 3
    assert data.clients.y.sum() == 1500
