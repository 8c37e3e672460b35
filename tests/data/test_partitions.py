import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.core.errors import InputError
from fedpriv.core.randomness import PublicStream
from fedpriv.data import PARTITIONS
from fedpriv.data.partitions import Dirichlet, Iid, Natural, NaturalOrDirichlet, Quantity, Shards

STREAM = PublicStream.from_seed(0)
LABELS = np.arange(6000) % 10
EVERY = [NaturalOrDirichlet(), Dirichlet(1e-6), Dirichlet(1e12), Shards(1), Quantity(), Iid()]


def label_counts(partition, population=100):
    counts = np.zeros((population, 10), int)
    np.add.at(counts, (partition.assign(LABELS, population, STREAM), LABELS), 1)
    return counts


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.data())
def test_every_example_gets_one_client_repeatably(labels, data):
    population = data.draw(st.integers(1, len(labels)))
    for partition in EVERY:
        owners = partition.assign(np.array(labels), population, STREAM)
        assert owners.shape == (len(labels),)
        assert owners.min() >= 0
        assert owners.max() < population
        assert np.array_equal(owners, partition.assign(np.array(labels), population, STREAM))


def test_dirichlet_skews_labels_and_sizes_more_as_alpha_falls():
    skewed, usual, even = (label_counts(Dirichlet(alpha)) for alpha in (0.05, 0.5, 100.0))
    top_share = [counts.max(axis=1).sum() / len(LABELS) for counts in (skewed, usual, even)]
    assert top_share[0] > 0.7 > top_share[1] > 0.25 > top_share[2]
    assert usual.sum(axis=1).std() > 2 * even.sum(axis=1).std()


def test_shards_give_equal_sizes_and_few_classes():
    counts = label_counts(Shards(2))
    assert set(counts.sum(axis=1)) == {60}
    assert (counts > 0).sum(axis=1).max() == 2


def test_quantity_skews_sizes_but_not_labels_and_leaves_nobody_empty():
    counts = label_counts(Quantity())
    sizes = counts.sum(axis=1)
    assert sizes.min() >= 1
    assert sizes.max() > 4 * np.median(sizes)
    assert counts[sizes.argmax()].max() < 0.2 * sizes.max()


def test_iid_sizes_differ_by_at_most_one():
    assert np.ptp(label_counts(Iid(), 70).sum(axis=1)) == 1


@pytest.mark.parametrize("partition", EVERY)
def test_more_clients_than_examples_is_refused(partition):
    with pytest.raises(InputError, match="client=6001 is more than the 6,000"):
        partition.assign(LABELS, 6001, STREAM)


def test_more_shards_than_examples_is_refused():
    with pytest.raises(InputError, match="shards_per_client"):
        Shards(2).assign(LABELS, 4000, STREAM)


def test_natural_without_users_names_the_remedy():
    with pytest.raises(InputError, match=r"set data\.user"):
        Natural().assign(LABELS, 10, STREAM)


@pytest.mark.parametrize(
    ("name", "key"), [("auto", "alpha"), ("quantity", "alpha"), ("shards", "shards_per_client")]
)
def test_zero_is_refused(name, key):
    with pytest.raises(InputError, match=f"partition.{key}"):
        PARTITIONS.build({"name": name, key: 0})
