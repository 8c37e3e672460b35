"""The derived graph against SciPy's distributions and graph search."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats
from scipy.sparse.csgraph import connected_components

from fedpriv.core.errors import InputError
from fedpriv.secagg.protocol import Graph, derive_graph


def adjacency(graph, cohort):
    matrix = np.zeros((cohort, cohort), bool)
    for seat in range(cohort):
        matrix[seat, graph.neighbours(seat, cohort)] = True
    return matrix


def allowed_thresholds(cohort, degree, dropped, colluders):
    thresholds = np.arange(1, degree + 1)
    exposed = stats.hypergeom.sf(thresholds - 1, cohort - 1, colluders, degree)
    lost = stats.hypergeom.cdf(thresholds - 1, cohort - 1, cohort - 1 - dropped, degree)
    cut = stats.hypergeom.pmf(degree // 2, cohort, dropped + colluders, degree // 2)
    return thresholds[(cohort * np.maximum(exposed, cut) <= 2**-41) & (cohort * lost <= 2**-30)]


@pytest.mark.parametrize("cohort", [100, 1000, 100_000])
@pytest.mark.parametrize(("dropout", "collusion"), [(0.1, 0.05), (0.29, 0.0), (0.0, 0.2), (0.3, 0.3)])
def test_the_bounds_hold_and_the_next_lower_degree_breaks_them(cohort, dropout, collusion):
    graph = derive_graph(cohort, dropout, collusion)
    counts = round(dropout * cohort), round(collusion * cohort)
    assert graph.threshold in allowed_thresholds(cohort, graph.degree, *counts)
    assert len(allowed_thresholds(cohort, graph.degree - 2, *counts)) == 0


@pytest.mark.parametrize(("dropout", "collusion"), [(0.0, 0.0), (0.1, 0.05), (0.5, 0.49), (0.9, 0.0)])
def test_every_small_cohort_has_a_graph(dropout, collusion):
    for cohort in range(1, 70):
        graph = derive_graph(cohort, dropout, collusion)
        assert graph.fits(cohort)
        assert graph.degree == cohort - 1 or cohort > 17
        if graph.degree == cohort - 1:
            assert math.floor(collusion * cohort) < graph.threshold <= cohort - math.floor(dropout * cohort)


def test_the_degree_grows_no_faster_than_the_logarithm():
    assert derive_graph(10**6, 0.1, 0.05).degree <= 2 * derive_graph(10**3, 0.1, 0.05).degree


@pytest.mark.parametrize(
    ("cohort", "dropout", "collusion", "named"),
    [
        (100, -0.1, 0.0, "secagg.dropout"),
        (100, math.nan, 0.0, "secagg.dropout"),
        (100, 0.1, 1.0, "secagg.collusion"),
        (100, 0.5, 0.5, "secagg.dropout.*secagg.collusion"),
        (100_000, 0.5, 0.45, "secagg.dropout.*secagg.collusion"),
        (0, 0.1, 0.1, "cohort"),
    ],
)
def test_impossible_settings_are_named(cohort, dropout, collusion, named):
    with pytest.raises(InputError, match=named):
        derive_graph(cohort, dropout, collusion)


@pytest.mark.parametrize(("cohort", "degree"), [(1, 0), (2, 1), (8, 2), (8, 4), (8, 7), (9, 4)])
def test_the_graph_is_regular_and_connectivity_matches_a_search(cohort, degree):
    graph = Graph(degree, 1)
    matrix = adjacency(graph, cohort)
    assert (matrix == matrix.T).all() and (matrix.sum(axis=1) == degree).all() and not matrix.trace()
    for size in range(1, cohort + 1):
        for seats in itertools.combinations(range(cohort), size):
            components, _ = connected_components(matrix[np.ix_(seats, seats)])
            assert graph.connects(seats, cohort) == (components == 1)
