"""One unit's records do not change how the others' are read or placed, or else a caveat says that they can."""

from dataclasses import replace

import numpy as np
import pytest

from fedpriv.core.errors import InputError
from fedpriv.data.tabular.cells import read_cells
from tests.data.helpers import request, said, sizes, source, write

PEOPLE = ["user,city,size,y", *(f"u{i},{['Łódź', 'Kraków'][i % 2]},{i % 7},{i % 2}" for i in range(40))]


def lines(path, rows, charset="utf-8"):
    return write(path, "\n".join([*rows, ""]).encode(charset))


def prepared(name, path, asked=None, **keys):
    return source(name, path=path, **keys).prepare(asked or request())


def table(path, asked=None, **keys):
    return prepared("table", path, asked, label="y", **keys)


def caveats(name, path, asked=None, **keys):
    """Those known before there is a schema, which the encoded data must repeat."""
    found = prepared(name, path, asked, **keys).caveats
    assert set(found) <= set(source(name, path=path, **keys).load(asked or request()).caveats)
    return found


def leaf(path, **users):
    return write(path, {"user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()}})


def test_a_bundled_test_set_that_names_users_is_a_caveat_until_it_is_declared(tmp_path):
    x, path = np.arange(40.0), tmp_path / "a.npz"
    arrays = {"x_train": x, "y_train": x % 2, "user_train": x, "x_test": x, "y_test": x % 2}
    np.savez(path, **arrays)
    assert not caveats("npz", path)
    np.savez(path, **arrays, user_test=x + 100)
    assert said(caveats("npz", path), "data.test_path")
    assert not caveats("npz", path, request(validation=0.3))
    for keys in ({"test_split": "test"}, {"test_split": None}, {"test_path": path}):
        assert not caveats("npz", path, **keys)


def test_a_test_folder_of_users_is_a_caveat(tmp_path):
    for side in ("train", "test"):
        leaf(tmp_path / side / "a.json", ann=([[1], [2]], [0, 1]))
    assert said(caveats("leaf", tmp_path), "data.test_path")
    assert not caveats("leaf", tmp_path, test_path=tmp_path / "test")


def test_copies_are_numbered_within_their_group(file):
    draws = np.random.default_rng(0).integers(2, size=(900, 2))
    rows = [f"p{i // 3},{a},{y}" for i, (a, y) in enumerate(draws)]
    whole, less = (
        table(lines(file, ["patient,a,y", *kept]), request(4), unit="patient").placement.trains_with
        for kept in (rows, rows[3:])
    )
    assert whole[3:].tolist() == less.tolist()


def test_artificial_clients_go_by_the_number_of_groups(file):
    rows = ["patient,a,y", *(f"p{i},{i},{i % 2}" for i in range(30)), *(f"p0,{i},1" for i in range(200))]
    assert table(lines(file, rows), unit="patient").placement.population == 16
    with pytest.raises(InputError, match="more than the 30 groups"):
        table(file, request(31), unit="patient")


def test_a_user_with_no_usable_record_is_an_empty_client(file):
    lines(file, [*PEOPLE, "zed,Rome,1,", "bot,Rome,1,0", ",Rome,1,0"])
    found = source("table", path=file, label="y", user="user", missing={"user": "bot"}, test_fraction=0)
    data = found.load(request())
    assert (data.user_ids[-1], sizes(data)) == ("zed", [1] * 40 + [0])
    assert said(data.notes, "Dropped 1 of 41 records with no label")


@pytest.mark.parametrize("city", ["Kraków", "Орёл"])
def test_a_row_in_windows_1252_leaves_the_others_utf8(city, tmp_path):
    content = b"user,text\n" + f"ann,{city}\n".encode() * 20 + "zed,Köln\n".encode("cp1252")
    for name, keys in (("a.csv", {"user": "user"}), ("a.txt", {})):
        found = prepared("text", write(tmp_path / name, content), test_fraction=0, **keys)
        assert [text.split(",")[-1] for text in found.records.inputs[-2:]] == [city, "Köln"]
        assert said(found.notes, "utf-8 and cp1252")
        assert not found.caveats
    assert read_cells(tmp_path / "a.csv", rules=1).columns["text"].text(0) != city


def test_a_guessed_character_set_is_a_caveat(file, tmp_path):
    lines(file, [row.replace("Łódź", "Köln") for row in PEOPLE], "cp1252")
    text = write(tmp_path / "a.txt", file.read_bytes())
    for name, path, keys in (
        ("table", file, {"label": "y"}),
        ("text", file, {"text": 2}),
        ("text", text, {}),
    ):
        assert said(caveats(name, path, **keys), "data.charset")
        assert not caveats(name, path, charset="cp1252", **keys)
    for charset in ("utf-8", "utf-8-sig", "utf-16"):
        assert not table(lines(file, PEOPLE, charset)).caveats


@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_stray_quotation_mark_is_text_in_its_own_cell_only(separator, file):
    rows = ["user,text", 'a,"good ""day"""', "b,fine", "c,so", "d,well", 'z,"Big" Apple']
    cells = read_cells(lines(file, [row.replace(",", separator) for row in rows]))
    assert cells.columns["text"].texts() == ['good "day"', "fine", "so", "well", '"Big" Apple']
    assert not cells.caveats
    assert read_cells(file, rules=1).columns["text"].text(0) == '"good ""day"""'


def test_a_stray_quotation_mark_leaves_a_cell_of_several_lines_whole(file):
    cells = read_cells(lines(file, ["user\ttext", 'a\t"one\ntwo"', "b\tso", 'z\t"Big" Apple']))
    assert cells.columns["text"].texts() == ["one\ntwo", "so", '"Big" Apple']


def test_only_spaces_before_a_cell_are_removed(file):
    rows = ["user,text", 'a,the "old" town', 'b,"so, ""it"" is"', 'z, "x, y"']
    assert read_cells(lines(file, rows)).columns["text"].texts() == ['the "old" town', 'so, "it" is', "x, y"]


def test_a_quotation_mark_that_could_span_rows_is_a_caveat(tmp_path):
    path = lines(tmp_path / "a.tsv", ["user\ttext", 'a\t"It began', 'b\tit is 5"', 'c\t"so"'])
    keys = {"user": "user", "test_fraction": 0}
    assert said(caveats("text", path, **keys), "data.quotes")
    found = prepared("text", path, quotes=False, **keys)
    assert (found.records.inputs, found.caveats) == (['"It began', 'it is 5"', '"so"'], ())


def test_a_guessed_script_or_chat_is_a_caveat(tmp_path):
    play = lines(tmp_path / "play.txt", [f"Role {i}:\nHear me: now.\nGo.\n" for i in range(20)])
    assert said(caveats("text", play), "data.format=script")
    assert not caveats("text", play, format="script")
    chat = [f"user{i}: hello" for i in range(20)]
    path = lines(tmp_path / "chat.txt", chat)
    for form in ("auto", "script"):
        assert said(caveats("text", path, format=form), "data.format=chat")
    found = prepared("text", lines(path, ["zed: my poem", *["a line"] * 50, *chat]), format="chat")
    assert (len(found.user_ids), found.caveats) == (21, ())


def test_a_leaf_window_is_judged_by_itself_once_the_task_is_stated(tmp_path):
    path = leaf(tmp_path / "a.json", ann=(["abc", "bcd"], ["d", "e"]), zed=(["no", "other"], ["w", 4]))
    keys = {"task": "next_token", "test_fraction": 0}
    found = prepared("leaf", path, **keys)
    assert (found.records.inputs, found.caveats) == (["abcde", "now", "other"], ())
    assert source("leaf", **keys).under(1).records(path, None, True).inputs[0] == "abc"
    assert said(caveats("leaf", path, test_fraction=0), "data.task")
    old = source("leaf", path=path, test_fraction=0).load(replace(request(), rules=1))
    assert not said(old.caveats, "data.task")


def test_columns_that_one_user_can_add_or_remove_are_a_caveat(file, tmp_path):
    lines(tmp_path / "sites" / "a.csv", ["size,y", "1,0", "2,1"])
    lines(tmp_path / "sites" / "b.csv", ["size,age,y", "1,5,0", "2,6,1"])
    lines(file, [f"{PEOPLE[0]},", *(f"{row},{'x' * (i % 2)}" for i, row in enumerate(PEOPLE[1:]))])
    for path in (tmp_path / "sites", file):
        assert said(table(path).caveats, "data.columns")
        assert not table(path, columns="size").caveats
    indexed = [f",{PEOPLE[0]}", *(f"{i},{row}" for i, row in enumerate(PEOPLE[1:]))]
    assert not table(lines(file, indexed)).caveats
