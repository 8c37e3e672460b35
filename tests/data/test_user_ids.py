import json
from dataclasses import replace

import numpy as np
import pytest

from fedpriv.core.errors import InputError
from fedpriv.data.sources.in_memory import gather
from fedpriv.data.user_ids import released_user_keys, user_keys
from tests.data import helpers
from tests.data.tables import HEADER, as_text, changed, clean_rows, load, said, write


@pytest.mark.parametrize(
    "spellings",
    [
        ["7", "007", "7.0", "7,0", "+7", "7.000", "７", "'007", '="007"'],
        ["100000", "1e+05", "100,000", "100 000", "1.00E+05"],
        ["1234", "1,234", "1.234", "1,234.0"],
        ["José Ruiz", "JOSÉ  RUIZ", "Jose\u0301\xa0Ruiz", "JosÃ© Ruiz", "\ufeffjosé ruiz\u200b"],
    ],
)
def test_spellings_of_one_person_are_one_user(spellings):
    assert len(set(user_keys(spellings))) == 1


IDS = ["1,234", "1234", "77", "88", "Ann Lee", "annlee"]


def users_from(form, folder, rules):
    rows = [{"user": user, "text": "ab"[i % 2], "y": i % 2} for i, user in enumerate(IDS)]
    if form == "python":
        return gather({user: (np.zeros((1, 1)), np.zeros(1)) for user in IDS}, None, rules).users
    name, keys = form.split()[0], {"user": "user", "label": "y"}
    if form == "text jsonl":
        path = write(folder / "a.jsonl", "\n".join(map(json.dumps, rows)))
    elif form == "npz":
        np.savez(path := folder / "a.npz", x=np.arange(6), y=np.arange(6) % 2, user=np.array(IDS))
    elif form == "leaf":
        users = {row["user"]: {"x": [[1]], "y": [row["y"]]} for row in rows}
        path, keys = write(folder / "a.json", json.dumps({"user_data": users})), {}
    else:
        path = write(folder / "a.csv", [list(rows[0]), *(row.values() for row in rows)])
    source = helpers.source(name, path=path, test_fraction=0, **keys)
    return source.load(replace(helpers.request(), rules=rules)).clients.population


@pytest.mark.parametrize(
    ("form", "under_version_1"),
    [("table", 5), ("text csv", 4), ("text jsonl", 5), ("npz", 5), ("leaf", 5), ("python", 5)],
)
def test_every_source_finds_the_same_users_and_an_old_run_keeps_its_own(form, under_version_1, tmp_path):
    assert users_from(form, tmp_path, rules=2) == 4
    assert users_from(form, tmp_path, rules=1) == under_version_1


def test_long_ids_stay_apart():
    ids = ["12345678901234567890123456789012345", "12345678901234567890123456789012346.0", "12e3", "12000"]
    assert len(set(user_keys(ids))) == 4


def test_ids_that_cannot_be_placed_are_refused(file):
    with pytest.raises(InputError, match="could be user 7000 or user 7"):
        released_user_keys(["7", "7000", "7.000"])
    with pytest.raises(InputError, match="rounded as a number"):
        load(write(file, changed("user id", lambda _: "1.23457E+15", every=40)))


@pytest.mark.parametrize("mark", ["", "NA", "?", "unknown", "guest"])
def test_a_row_without_an_id_is_nobodys(mark, file):
    data = load(write(file, changed("user id", lambda _: mark, every=9)), missing="Guest", test_fraction=0)
    assert (data.clients.population, data.clients.examples) == (25, 66)
    assert f"Dropped 9 of 75 records with {'a' if mark == 'guest' else 'no'} user id" in said(data)


def test_merged_and_similar_ids_are_reported(file):
    rows = changed("user id", lambda text: f"u-{text}")
    rows[1][0], rows[4][0] = "U-1", "u02"
    notes = said(load(write(file, rows)))
    assert "'U-1' and 'u-1'" in notes
    assert "'u-2' and 'u02'" in notes


def test_whole_users_are_held_out(file):
    data = load(write(file, clean_rows()))
    assert (data.clients.population, len(data.held_out.y)) == (19, 18)
    assert data.held_out.owners.min() == 19 and data.private_held_out


def test_an_unnamed_user_column_is_pointed_out(file):
    assert "set data.user=user_id" in said(load(write(file, clean_rows()), user=None))


@pytest.fixture
def sites(tmp_path):
    rows = clean_rows()[1:]
    write(tmp_path / "north.data", rows[:25])
    write(
        tmp_path / "south.data",
        as_text([[cell.replace(".", ",") for cell in row] for row in rows[25:50]], ";"),
    )
    write(tmp_path / "west.CSV", [row[::-1] for row in [HEADER, *rows[50:]]])
    write(tmp_path / "survey.names", "The columns are described here.")
    return tmp_path


def test_each_file_is_a_user_and_few_users_give_up_rows(sites):
    data = load(sites, user=None, names=HEADER)
    assert data.clients.sizes(np.arange(3)).tolist() == [22, 21, 22]
    assert "survey.names" in said(data)
    whole = load(sites, user=None, names=HEADER, hold_out="users", test_fraction=0.5)
    assert set(np.diff(whole.clients.offsets)) == {25} and whole.clients.population < 3
    assert load(sites / "*.data", user=None, names=HEADER).clients.population == 2


def test_a_note_on_many_files_is_said_once(sites):
    notes = load(sites / "*.data", user=None, label=7).notes
    assert [note for note in notes if "no header" in note] == [
        "north.data has no header: its columns are column_1 to column_7. Likewise south.data."
    ]


def test_a_person_in_two_files_is_one_user(sites, tmp_path_factory):
    whole = load(write(tmp_path_factory.mktemp("one") / "people.csv", clean_rows()))
    assert load(sites, names=HEADER).clients.fingerprint() == whole.clients.fingerprint()


def test_a_site_saved_twice_or_lacking_a_column_is_refused(sites):
    write(sites / "zone.csv", [row[:1] + row[2:] for row in clean_rows()])
    with pytest.raises(InputError, match=r"zone\.csv has no column age"):
        load(sites, names=HEADER)
    write(sites / "north.csv", clean_rows())
    with pytest.raises(InputError, match="saved twice"):
        load(sites, names=HEADER)


def test_a_test_file_shares_user_numbers_and_shapes_nothing(file, tmp_path):
    rows = clean_rows()
    test = [HEADER, ["002", "500", *rows[1][2:6], "YES."], ["99", *rows[2][1:6], "no."]]
    data = load(write(file, rows), test_path=write(tmp_path / "test.csv", test))
    assert (data.clients.examples, data.held_out.y.tolist()) == (75, [1, 0])
    assert data.clients.block(data.held_out.owners[:1]).rows.tolist() == [3, 4, 5]
    assert data.held_out.owners[1] == 25
    assert data.schema == load(file, test_fraction=0).schema
    assert "1 of its users also train" in said(data)
