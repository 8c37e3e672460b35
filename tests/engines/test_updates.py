"""The `Updates` contract, for the forms that never build the matrix."""

import numpy as np
import pytest
import torch

from fedpriv.core.vectors import Layout
from fedpriv.engines.steps import LinearStep
from fedpriv.engines.vectorised.factored import Factored
from fedpriv.engines.vectorised.updates import PieceUpdates
from tests.engines.zoo import FAST, assert_same, matrix


@pytest.mark.parametrize("failing", [False, True])
@pytest.mark.parametrize("name", ["mlp", "attention"])
def test_norms_sums_and_rows_describe_the_same_updates(name, failing):
    case = FAST[name]
    data, trainer = case.clients([5, 0, 13, 1, 8]), case.trainer()
    trainer._factor = True
    data.y[data.order[6]] += 99 * failing
    trained, layout = case.train(trainer, data), Layout.of(case.model())
    updates, pieces = trained.updates, matrix(trained).split(layout.sizes, dim=1)
    truth = torch.stack([piece.double().square().sum(1) for piece in pieces], dim=1)
    assert updates.squared_norms().dtype == torch.float64
    assert (updates.squared_norms() >= truth * (1 - 1e-5)).all()
    torch.testing.assert_close(updates.squared_norms(), truth, rtol=3e-3, atol=1e-12)

    scales = torch.rand(truth.shape, generator=torch.Generator().manual_seed(0))
    scaled = torch.cat([piece * scales[:, [index]] for index, piece in enumerate(pieces)], dim=1)
    assert_same(updates.weighted_sum(scales), scaled.sum(0))
    for clients in (slice(0, 2), slice(1, 4), slice(4, 9), slice(2, 2)):
        rows = updates.rows(scales, clients)
        assert rows.is_contiguous()
        assert_same(rows, scaled[clients])
        rows.fill_(7)


def factored(inputs, gradients):
    """The update of one client from [steps, rows, ...] factors."""
    shape = (gradients.shape[2], inputs.shape[2])
    form = Factored(torch.zeros(shape), 1, 1, LinearStep(lr=1.0))
    for a, g in zip(inputs, gradients, strict=True):
        form.forward(a[None], None)
        form.learn([g[None]], 1)
    return PieceUpdates([form.finish()], Layout(("weight",), (shape,)), np.arange(1))


@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize("kind", ["cancelling", "constant", "lopsided"])
def test_factored_norms_never_under_report(kind, quick, monkeypatch):
    monkeypatch.setattr("fedpriv.engines.vectorised.factored._ieee_products", lambda: quick)
    for seed in range(24):
        generator = torch.Generator().manual_seed(seed)
        inputs, gradients = (torch.randn(2, 8, width, generator=generator) for width in (3000, 16))
        if kind == "cancelling":
            inputs[1] = inputs[0] + 10 ** (-seed / 3) * inputs[1]
            gradients[1] = -gradients[0]
        elif kind == "constant":
            inputs = torch.full_like(inputs, 0.1 + seed / 7)
        else:
            inputs, gradients = inputs * 10.0 ** (2 * seed - 25), gradients * 10.0 ** (18 - 2 * seed)
        updates, one = factored(inputs, gradients), torch.ones(1, 1)
        bound = float(updates.squared_norms())
        for sent in (updates.weighted_sum(one), updates.rows(one, slice(None))):
            assert 0 < float(sent.double().square().sum()) <= bound
        if kind != "cancelling" or seed < 9:
            assert bound <= 1.02 * float(sent.double().square().sum())
