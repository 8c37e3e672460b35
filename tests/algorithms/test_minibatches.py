import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

from fedpriv.algorithms.minibatches import capped, shuffled_epochs
from fedpriv.core.randomness import PublicStream
from fedpriv.data.base import ArrayClients, ClientBlock
from fedpriv.engines.dropout import KeyedDropout
from tests.engines.zoo import FAST, PUBLIC


def batches(block, public=PUBLIC, epochs=2):
    plan = shuffled_epochs(block, public, epochs, 4)
    found = {int(client): [] for client in block.clients}
    for step in plan.steps:
        for rank, count in enumerate(step.counts):
            assert set(step.rows[rank, count:]) <= set(step.rows[rank, :count])
            found[int(block.clients[plan.order[rank]])].append(step.rows[rank, :count].tolist())
    return found


def test_each_epoch_passes_once_over_the_clients_own_rows():
    data = FAST["linear"].clients([9, 0, 4, 1, 30])
    for client, seen in batches(data.block(np.arange(5))).items():
        own = sorted(data.block(np.array([client])).rows)
        assert [len(batch) for batch in seen] == 2 * [min(4, len(own) - at) for at in range(0, len(own), 4)]
        rows = [row for batch in seen for row in batch]
        assert sorted(rows[: len(own)]) == sorted(rows[len(own) :]) == own


def test_order_depends_on_round_and_epoch_but_not_on_the_block():
    data = FAST["linear"].clients([9, 20, 7])
    alone = batches(data.block(np.array([1])))[1]
    assert alone == batches(data.block(np.array([2, 1, 0])))[1]
    assert alone != batches(data.block(np.array([1])), PUBLIC.child(2))[1]
    assert alone[:5] != alone[5:]


def test_every_order_is_as_likely():
    clients, nothing = 6000, np.empty(0)
    block = ClientBlock(
        np.arange(clients), np.full(clients, 4), np.tile(np.arange(4), clients), nothing, nothing
    )
    _, counts = np.unique(shuffled_epochs(block, PUBLIC, 1, 4).steps[0].rows, axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


def test_dropout_masks_are_unbiased_and_independent():
    with KeyedDropout(torch.arange(300, dtype=torch.int32)):
        first, second = (functional.dropout(torch.ones(300, 300), 0.25) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(first.mean()) == pytest.approx(1, abs=0.01)
    for a, b in (
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[1:], second[:-1]),
    ):
        assert abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) < 0.02


def test_a_cap_draws_afresh_from_each_clients_own_examples():
    owners = np.repeat(np.arange(3), [3, 40, 9])
    clients = ArrayClients.from_owners(np.zeros((52, 1)), np.zeros(52), owners, 3)
    block, streams = clients.block(np.arange(3)), [PublicStream.from_seed(seed) for seed in (0, 1)]
    first, second = (capped(block, stream, 5) for stream in streams)
    assert owners[first.rows].tolist() == [0] * 3 + [1] * 5 + [2] * 5 and len(set(first.rows)) == 13
    assert first.sizes.tolist() == [3, 5, 5] and set(first.rows) != set(second.rows)
    assert capped(clients.block(np.array([2])), streams[0], 5).rows.tolist() == first.rows[8:].tolist()
