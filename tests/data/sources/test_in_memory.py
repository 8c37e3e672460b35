import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from fedpriv.core.errors import InputError
from fedpriv.core.task import TaskSpec
from fedpriv.data.sources.example_form import as_array
from fedpriv.data.sources.in_memory import gather
from tests.data.helpers import of_client, request, said, sizes

X, Y = torch.arange(40.0).reshape(20, 2), torch.arange(20) % 2
WHOLE = TensorDataset(X, Y)


class Watched(Dataset):
    def __init__(self):
        self.read, self.buffer = [], torch.zeros(2)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read.append(int(index))
        return self.buffer.copy_(X[index]), int(Y[index])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X[3:6], Y[3:6], strict=True)


def federated(clients, test=None, **keys):
    return gather(clients, test).federated(TaskSpec("classification", (2,), 2), request(**keys))


@pytest.mark.parametrize(
    "form",
    [
        (X[3:6], Y[3:6]),
        [X[3:6].double().numpy(), Y[3:6].int().numpy()],
        (X[3:6].tolist(), Y[3:6].tolist()),
        list(zip(X[3:6], Y[3:6], strict=True)),
        TensorDataset(X[3:6].clone().requires_grad_(), Y[3:6]),
        Subset(WHOLE, torch.tensor([3, 4, 5])),
        Subset(Subset(WHOLE, range(2, 20)), [1, 2, 3]),
        Subset(Watched(), [3, 4, 5]),
        Subset(WHOLE, [3]) + Subset(WHOLE, [4, 5]),
        Stream(),
    ],
)
def test_every_form_gives_the_same_examples(form):
    x, y = of_client(federated([form]), 0)
    assert (x.dtype, y.dtype) == (np.float32, np.int64)
    assert np.array_equal(x, X[3:6]) and np.array_equal(y, Y[3:6])


def test_a_subset_reads_its_own_rows_and_no_others():
    base = Watched()
    data = federated([Subset(base, [7, 2]), Subset(base, []), Subset(base, [11])])
    assert list(dict.fromkeys(base.read)) == [7, 2, 11] and sizes(data) == [2, 0, 1] and not data.caveats


def test_users_of_a_mapping_are_in_order_and_spellings_merge():
    data = federated({"bob": (X[:1], Y[:1]), "Ann": (X[1:3], Y[1:3]), "ann ": (X[3:6], Y[3:6])})
    assert sizes(data) == [5, 1] and said(data.notes, "Merged 1 other spelling")


def test_shared_rows_are_declared():
    assert said(federated([Subset(WHOLE, [0, 1]), Subset(WHOLE, [1, 2])]).caveats, "several clients")
    assert said(federated([WHOLE, WHOLE]).caveats, "several clients")
    assert said(federated([Subset(WHOLE, [0, 1])], WHOLE).caveats, "in the test set too")
    assert not federated([Subset(WHOLE, [0, 1])], Subset(WHOLE, [2])).caveats


def test_a_partition_splits_one_data_set():
    assert sizes(federated([WHOLE], partition="iid", client=4)) == [4, 5, 4, 7]


@pytest.mark.parametrize(
    ("clients", "words"),
    [
        ([], "a data set for each client"),
        ([(X[:0], Y[:0])], "no example in any client"),
        ((X, Y), r"clients\[0\] is a Tensor"),
        ([(X, Y[:5])], "a row for every example"),
        ([(X, Y), (X[:, :1], Y)], r"inputs of clients\[1\] have shape \[1\]"),
        ([(X / 0, Y)], "NaN or infinity"),
        ([[(X[0], 1), (X[1], None)]], "holds None"),
        ([(X[:2], ["cat", "dog"])], "other than numbers"),
        ([[{"x": 1}]], "which of them is the label"),
        ([[1, 2, 3]], "not a pair"),
        ([Subset(WHOLE, [20])], "outside its 20 rows"),
        ([Subset(WHOLE, Y == 1)], "not a mask"),
        ({None: (X, Y)}, "names no user"),
    ],
)
def test_refusals(clients, words):
    with pytest.raises(InputError, match=words):
        gather(clients, None)


def test_sparse_inputs_are_read_as_their_values():
    x = torch.eye(4)
    array = as_array(x.to_sparse(), "clients[0]")
    assert np.array_equal(array, x.numpy())
