import math

import numpy as np
import pytest

from fedpriv.accounting import accountant
from fedpriv.accounting.events import Gaussian
from fedpriv.audit import bounds
from fedpriv.audit.canary_audit import enlarged
from fedpriv.audit.directions import Directions
from fedpriv.mechanisms.samplers import Schedule


# Computed independently from the formula of Steinke, Nasr and Jagielski (2023), as in jax_privacy's auditing.py.
@pytest.mark.parametrize(
    ("canaries", "delta", "epsilon"), [(100, 0.0, 0.702213931), (1000, 1e-4, 0.672984664)]
)
def test_one_run_reference_cases(canaries, delta, epsilon):
    assert bounds.one_run_bound(canaries, 100, 75, delta) == pytest.approx(epsilon, rel=1e-5)


def test_guesses_at_chance_or_below_show_nothing():
    assert [bounds.one_run_bound(100, 100, correct, 1e-5) for correct in (0, 10, 55)] == [0, 0, 0]


def test_the_bound_passes_a_true_epsilon_at_most_one_time_in_twenty():
    correct = np.random.default_rng(0).binomial(200, math.e / (1 + math.e), 4000)  # randomised response
    found = {count: bounds.one_run_bound(200, 200, count, 0.0) for count in set(correct.tolist())}
    assert 0.02 < np.mean([found[count] > 1 for count in correct]) < 0.06


@pytest.mark.parametrize("noise", [0.3, 1.0, 8.0])
def test_the_gaussian_epsilon_is_the_accountants(noise):
    exact = accountant.epsilon([Gaussian(noise)], 1e-6, "pld")
    assert bounds.gaussian_epsilon(1 / noise, 1e-6) == pytest.approx(exact, rel=2e-3)


def test_the_gaussian_epsilon_at_its_ends():
    assert [bounds.gaussian_epsilon(shift, 1e-5) for shift in (-1, 0, 1e-9, math.inf)] == [0, 0, 0, math.inf]
    assert bounds.gaussian_epsilon(900, 1e-5) == pytest.approx(900**2 / 2, rel=0.02)


def test_randomised_response_lies_on_the_allowed_curve():
    flip = 1 / (1 + math.exp(2))
    assert bounds.allowed_rate(np.array([0, flip, 1]), 2.0, 0.0) == pytest.approx([0, 1 - flip, 1])


@pytest.mark.parametrize("dense", [True, False])
def test_directions_are_orthonormal(dense):
    directions, each = Directions.draw(30, 47, np.random.default_rng(0), dense=dense), np.arange(30)
    rows = directions.sums(30, each, each, np.ones(30))
    assert rows @ rows.T == pytest.approx(np.eye(30), abs=1e-5)
    assert directions.project(rows) == pytest.approx(np.eye(30), abs=1e-5)


@pytest.mark.parametrize(
    ("population", "cohort"), [(1000, 100), (4, 4), (299, 30), (6127, 613), (10**6, 100)]
)
@pytest.mark.parametrize("wanted", [4, 1000])
def test_extra_clients_keep_the_sampling_rate(population, cohort, wanted):
    extra, larger = enlarged(Schedule(population, cohort, 10), wanted)
    assert extra >= wanted
    assert 0.995 * cohort / population <= larger / (population + extra) <= cohort / population
