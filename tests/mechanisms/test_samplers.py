import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedpriv.core.randomness import SecretStream
from fedpriv.mechanisms.samplers import (
    FixedSizeSampler,
    MinSeparationSampler,
    ParticipationHistory,
    PoissonSampler,
    Schedule,
)


def history(sampler, schedule, cap=None, online=None):
    history, drawn = (
        ParticipationHistory(schedule.population, cap),
        np.zeros((schedule.rounds, schedule.population), bool),
    )
    history.online = online
    for number in range(1, schedule.rounds + 1):
        cohort = sampler.draw(number, schedule, history, SecretStream.create(0).child(number))
        history.record(number, cohort)
        drawn[number - 1, cohort] = True
    return drawn


def test_poisson_sampling_is_one_independent_coin_for_each_client():
    patterns = history(PoissonSampler(), Schedule(4, 1, 6000)) @ (1 << np.arange(4))
    chances = [0.25 ** p.bit_count() * 0.75 ** (4 - p.bit_count()) for p in range(16)]
    assert stats.chisquare(np.bincount(patterns, minlength=16), np.array(chances) * 6000).pvalue > 0.01


def test_a_fixed_cohort_is_uniform():
    drawn = history(FixedSizeSampler(), Schedule(5, 2, 3000))
    assert set(drawn.sum(1)) == {2}
    assert stats.chisquare(np.unique(drawn, axis=0, return_counts=True)[1]).pvalue > 0.01


@pytest.mark.parametrize("sampler", [PoissonSampler(), FixedSizeSampler()])
def test_offline_clients_are_not_made_up_for(sampler):
    drawn = history(sampler, Schedule(10, 2, 2000), online=np.arange(10) < 5)
    assert drawn.mean(0) == pytest.approx([0.2] * 5 + [0] * 5, abs=0.03)


@pytest.mark.parametrize("sampler", [PoissonSampler(), FixedSizeSampler(), MinSeparationSampler()])
def test_nobody_passes_the_cap(sampler):
    assert set(history(sampler, Schedule(20, 10, 60), cap=3).sum(0)) == {3}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(population=st.integers(1, 40), rounds=st.integers(1, 30), data=st.data())
def test_turns_fill_every_cohort_and_keep_their_gap(population, rounds, data):
    schedule = Schedule(population, data.draw(st.integers(1, population)), rounds)
    drawn = history(MinSeparationSampler(), schedule, cap=schedule.even_participations)
    assert set(drawn.sum(1)) == {schedule.expected_cohort}
    for participations in drawn.T:
        assert (np.diff(np.flatnonzero(participations)) >= population // schedule.expected_cohort).all()
