"""One client must not change the others' updates, or it would move the sum by more than its clip norm."""

import numpy as np
import pytest
import torch
from torch import nn

from fedpriv.algorithms.dpsgd import DpSgd
from fedpriv.core.vectors import Layout
from fedpriv.data.base import ArrayClients
from fedpriv.engines.per_example.opacus_hooks import OneByOne
from fedpriv.engines.steps import LinearStep
from fedpriv.engines.vectorised.factored import Factored
from fedpriv.engines.vectorised.updates import PieceUpdates
from tests.engines.zoo import CLASSES, FAST, Case, assert_same, matrix

WIDE = Case(
    lambda: nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 20), nn.Linear(20, CLASSES)), (64,)
)


def blocks(trainer, data, count):
    """The blocks of the first `count` clients, and what each learnt."""
    return [(some, WIDE.train(trainer, data, some)) for some in trainer.blocks(data.sizes(np.arange(count)))]


def forms(trained):
    return tuple(type(piece).__name__ for piece in trained.updates._pieces)


def test_a_client_takes_the_form_that_it_would_take_alone():
    data, trainer = WIDE.clients([1, 7, 20, 21, 33, 40, 41, 60, 90, 150]), WIDE.trainer(batch_size=20)
    found = blocks(trainer, data, data.population)
    assert len({forms(trained) for _, trained in found}) > 1
    for some, trained in found:
        assert {forms(WIDE.train(trainer, data, [client])) for client in some} == {forms(trained)}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("size", "newcomer", "epochs"), [(24, 40, 1), (24, 90, 1), (8, 20, 3), (8, 11, 1)])
def test_a_larger_newcomer_leaves_the_others_updates(precision, size, newcomer, epochs):
    source, others = WIDE.clients([size + newcomer]), 40
    # The others are alike, so that their differences would add up.
    order = np.concatenate([np.tile(np.arange(size), others), size + np.arange(newcomer)])
    data = ArrayClients(source.x, source.y, order, np.append(np.arange(others + 1) * size, len(order)))
    trainer = WIDE.trainer(batch_size=20, epochs=epochs, precision=precision)

    def their_sum(count):
        rows = torch.cat([matrix(trained)[some < others] for some, trained in blocks(trainer, data, count)])
        return (rows / rows.norm(dim=1, keepdim=True)).double().sum(0)

    moved = (their_sum(others + 1) - their_sum(others)).norm()
    assert moved < others * (1e-5 if precision == "float32" else 2e-4)


@pytest.mark.parametrize("quick", [True, False])
def test_a_factor_that_a_clip_would_overflow_breaks_its_client_alone(quick, monkeypatch):
    monkeypatch.setattr("fedpriv.engines.vectorised.factored._ieee_products", lambda: quick)
    inputs, gradients = torch.ones(2, 2, 5), torch.ones(2, 2, 3)
    inputs[1, 0], gradients[1, 0] = 0.0, 1e37
    form = Factored(torch.zeros(3, 5), 2, 2, LinearStep(lr=1.0))
    form.forward(inputs, None)
    form.learn([gradients], 2)
    updates = PieceUpdates([form.finish()], Layout(("weight",), ((3, 5),)), np.arange(2))
    scales = torch.full((2, 1), 1e9)
    assert updates.squared_norms()[1] == 0
    assert_same(updates.weighted_sum(scales), torch.full((15,), -2e9))
    assert not updates.rows(scales, slice(1, 2)).any()


def test_under_dpsgd_only_a_record_that_raises_changes_engines(monkeypatch):
    case, redone = FAST["mlp"], []
    data, trainer = case.clients([5, 0, 9, 3]), case.trainer(DpSgd(0.7, 0.5, 1.0, 2, 4.0))
    culprit, add = data.order[5], OneByOne.add
    data.y[culprit] = 99
    expected = matrix(case.train(case.trainer(DpSgd(0.7, 0.5, 1.0, 2, 4.0), engine="loop"), data))

    def watched(self, sums, weights, block, step, clip_norm):
        redone.extend(step.rows[step.real])
        return add(self, sums, weights, block, step, clip_norm)

    monkeypatch.setattr(OneByOne, "add", watched)
    assert_same(matrix(case.train(trainer, data)), expected)
    assert set(redone) == {culprit}


def test_clients_whose_batches_fill_a_block_take_the_loop_and_the_rest_never_do():
    def network():
        return nn.Sequential(
            nn.Conv2d(1, 64, 1), nn.GroupNorm(4, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
        )  # fmt: skip

    case = Case(network, (1, 40, 40))
    data, trainer = case.clients([1, 2, 3, 20, 25]), case.trainer(batch_size=20)
    assert trainer.description.startswith("layerwise: the loop for clients whose batches fill a block")
    for some in trainer.blocks(data.sizes(np.arange(5))):
        trained = case.train(trainer, data, some)
        assert {client < 3 for client in some} == {isinstance(trained.updates, PieceUpdates)}
        assert_same(
            matrix(trained), matrix(case.train(case.trainer(batch_size=20, engine="loop"), data, some))
        )
