from dataclasses import replace

import numpy as np
import pytest

from fedpriv.core.errors import InputError
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import Examples
from fedpriv.data.split import federate
from tests.data.helpers import of_client, request, said, sizes

TASK = TaskSpec("classification", (2,), 2)


def examples(owners, users=True):
    """The features of a row are its number and its user."""
    owners = np.array(owners, np.int64)
    rows = np.arange(len(owners))
    return Examples(np.stack([rows, owners], 1).astype(np.float32), rows % 2, owners if users else None)


PEOPLE = np.tile(np.arange(20) * 7, 10)


def training(data):
    block = data.clients.block(np.arange(data.clients.population))
    return block.x[block.rows]


def test_users_are_the_clients_and_whole_users_are_held_out():
    data = federate(examples(PEOPLE), TASK, request())
    assert sizes(data) == [10] * 16
    assert all(len(set(of_client(data, client)[0][:, 1])) == 1 for client in range(16))
    assert not set(training(data)[:, 1]) & set(data.held_out.x[:, 1])
    assert set(data.held_out.owners) == {16, 17, 18, 19}
    assert said(data.notes, "200 examples of size 2 from 20 users: 2 classes")
    assert not data.artificial
    assert said(federate(examples(PEOPLE), TASK, replace(request(), rules=1)).caveats, "held-out examples")


def test_client_takes_some_of_the_users_and_never_more_than_exist():
    assert sizes(federate(examples(PEOPLE), TASK, request(5, "natural"))) == [10] * 5
    with pytest.raises(InputError, match="client=17 is more than the 16 users"):
        federate(examples(PEOPLE), TASK, request(17))


@pytest.mark.parametrize("partition", ["dirichlet", "iid", "shards", "quantity"])
def test_dealing_users_out_again_is_declared(partition):
    data = federate(examples(PEOPLE), TASK, request(7, partition))
    assert (data.clients.population, data.clients.examples) == (7, 160)
    assert said(data.caveats, "artificial client")
    assert data.held_out.owners.min() >= 7


def test_held_out_rows_name_the_client_they_belong_to():
    data = federate(examples([*PEOPLE, 999]), TASK, request(), hold_out="rows")
    assert sizes(data) == [8] * 20 + [1]
    for x, owner in zip(data.held_out.x, data.held_out.owners, strict=True):
        assert of_client(data, owner)[0][0, 1] == x[1]


def test_a_given_test_set_is_used_whole_and_its_users_are_matched():
    data = federate(examples(PEOPLE), TASK, request(), test=examples([14, 5, 0]))
    assert data.clients.examples == 200
    assert data.held_out.owners.tolist() == [2, 20, 0]


@pytest.mark.parametrize("users", [True, False])
def test_validation_comes_from_training_data_and_never_from_the_test_share(users):
    tested, validated = (
        federate(examples(PEOPLE, users), TASK, request(4, validation=share)) for share in (None, 0.25)
    )
    test_rows, validation_rows = (set(data.held_out.x[:, 0]) for data in (tested, validated))
    assert len(test_rows) == len(validation_rows) == 40
    assert not test_rows & validation_rows
    assert not (test_rows | validation_rows) & set(training(validated)[:, 0])


def test_without_users_there_are_a_thousand_clients_or_one_an_example():
    for rows, population in ((5000, 1000), (50, 50)):
        data = federate(examples(range(rows), users=False), TASK, request(), test_fraction=0)
        assert (data.clients.population, data.held_out) == (population, None)


def test_a_regression_is_skewed_by_its_target():
    y = np.linspace(0, 1, 1000, dtype=np.float32)
    task = TaskSpec("regression", (1,), 1)
    data = federate(Examples(y[:, None], y), task, request(10, "shards"), test_fraction=0)
    assert all(len(set((of_client(data, client)[1] * 9.9999).astype(int))) <= 2 for client in range(10))


@pytest.mark.parametrize(
    ("owners", "keys", "message"),
    [
        ([], {}, "no examples"),
        ([3, 3], {}, "One user cannot be split"),
        ([1, 2], {"hold_out": "rows"}, "No user has rows to spare"),
        ([1, 2], {"test": examples([])}, "test set holds no examples"),
    ],
)
def test_refusals(owners, keys, message):
    with pytest.raises(InputError, match=message):
        federate(examples(owners), TASK, request(), **keys)
