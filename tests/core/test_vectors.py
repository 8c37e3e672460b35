import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.core.modular import reduced, signed
from fedpriv.core.vectors import DenseUpdates, Layout, squared_row_norms


def test_norms_of_long_rows_stay_accurate():
    rows = torch.full((1, 20_000_001), 0.1)
    assert float(squared_row_norms(rows)) == pytest.approx(20_000_001 * float(rows[0, 0]) ** 2, rel=1e-5)


def test_a_broken_update_is_zero_and_spares_the_others():
    matrix = torch.tensor([[1.0, 2.0, 3.0], [1.0, torch.nan, 1.0], [torch.inf, 0.0, 0.0], [0.0, 3e38, 3e38]])
    updates = DenseUpdates(matrix, Layout(("a", "b"), ((1,), (2,))))
    assert updates.weighted_sum(torch.ones(4, 2)).tolist() == [1, 2, 3]
    assert updates.squared_norms().sum(1).tolist() == pytest.approx([14, 0, 0, 0])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(bits=st.integers(4, 64), data=st.data())
def test_residues_lift_back_to_their_integers(bits, data):
    value = data.draw(st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))
    residue = reduced(np.array([value], np.int64), bits)
    assert (int(residue[0]), int(signed(residue, bits)[0])) == (value % 2**bits, value)
