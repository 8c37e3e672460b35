import pickle

import numpy as np
import pytest

from fedpriv.core.errors import InputError
from tests.data.helpers import load, of_client, request, source


def test_a_billion_clients_cost_no_memory():
    clients = load("synthetic", 10**9).clients
    assert clients.examples == 20 * 10**9
    assert clients.block(np.array([10**9 - 1])).x.shape == (20, 32)
    assert len(pickle.dumps(clients)) < 500_000


def test_a_client_is_the_same_in_any_block_population_and_device():
    keys = {"features": 5, "examples_per_client": 7}
    x, y = of_client(load("synthetic", 10**6, **keys), 77)
    block = load("synthetic", 100, **keys).clients.block(np.array([3, 77, 5]))
    on_device = source("synthetic", client_id=77, **keys).read(None)
    for other_x, other_y in ((block.x[7:14], block.y[7:14]), (on_device.x, on_device.y)):
        assert np.array_equal(x, other_x)
        assert np.array_equal(y, other_y)
    assert not np.array_equal(x, block.x[:7])
    assert (x.dtype, y.dtype) == (np.float32, np.int64)


def test_the_task_is_learnable():
    data = load("synthetic")
    block = data.clients.block(np.arange(200))
    centres = np.stack([block.x[block.y == label].mean(axis=0) for label in range(10)])
    guesses = np.linalg.norm(data.held_out.x[:, None] - centres, axis=2).argmin(axis=1)
    assert 0.75 < np.mean(guesses == data.held_out.y) < 0.95


def test_label_skew_makes_clients_differ():
    def top_share(skew):
        y = load("synthetic", label_skew=skew).clients.block(np.arange(200)).y.reshape(200, 20)
        return np.mean([np.bincount(row).max() / 20 for row in y])

    assert top_share(0) < 0.26 < top_share(1) < 0.9 < top_share(1000)


def test_validation_and_the_fingerprint_follow_the_settings():
    validation = source("synthetic").load(request(validation=0.1)).held_out
    assert not np.array_equal(validation.x, load("synthetic").held_out.x)
    variants = [load("synthetic"), load("synthetic", 5), load("synthetic", seed=1)]
    assert len({data.clients.fingerprint() for data in variants}) == 3


def test_refusals():
    with pytest.raises(InputError, match="leave partition out"):
        load("synthetic", partition="iid")
    with pytest.raises(InputError, match="examples_per_client"):
        load("synthetic", examples_per_client=10**9)
