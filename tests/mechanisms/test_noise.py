import numpy as np
import pytest
import torch
from scipy import stats

from fedpriv.core.errors import InputError
from fedpriv.core.randomness import SecretStream
from fedpriv.mechanisms.distributed import round_within, rounded_norm
from fedpriv.mechanisms.noise.distributions import (
    DiscreteGaussianNoise,
    GaussianNoise,
    LaplaceNoise,
    Shares,
    SkellamNoise,
)
from tests.mechanisms.plans import plan_of, release_of

STREAM = SecretStream.create(0)


def test_gaussian_noise_is_gaussian():
    drawn, _ = GaussianNoise().draw(200_000, 3.0, 1.0, STREAM)
    assert stats.kstest(drawn, stats.norm(scale=3).cdf).pvalue > 0.01


@pytest.mark.parametrize("std", [1.0, 2.5, 40.0, 4096.0])
@pytest.mark.parametrize("noise", [SkellamNoise(), DiscreteGaussianNoise()])
def test_integer_noise_has_its_exact_distribution(noise, std):
    drawn, _ = noise.draw_share(Shares(std, 1, 300_000, 1.0), STREAM.generator())
    edges = np.unique(np.round(np.linspace(-3.5, 3.5, 40) * std))
    if isinstance(noise, SkellamNoise):
        below = stats.skellam.cdf(edges, std**2 / 2, std**2 / 2)
    else:
        support = np.arange(-int(20 * std), int(20 * std) + 1)
        mass = np.exp(-(support**2) / (2 * std**2))
        below = (np.cumsum(mass) / mass.sum())[np.searchsorted(support, edges)]
    counts = np.bincount(np.searchsorted(edges, drawn), minlength=len(edges) + 1)
    assert stats.chisquare(counts, np.diff([0, *below, 1]) * len(drawn)).pvalue > 0.001


def test_rounding_stays_within_its_norm_and_is_nearly_unbiased():
    vector = np.random.default_rng(0).normal(size=64)
    vector *= 10 / np.linalg.norm(vector)
    generator, limit = STREAM.generator(), rounded_norm(10, 64)
    rounded = np.array([round_within(vector, limit, generator) for _ in range(2000)])
    assert np.linalg.norm(rounded, axis=1).max() <= limit
    assert np.abs(rounded.mean(0) - vector).max() < 0.06


@pytest.mark.parametrize("noise", ["skellam", "discrete_gaussian"])
def test_a_cohort_that_agrees_on_one_coordinate_is_recovered_from_16_bits(noise):
    plan = plan_of("privacy=distributed", f"noise={noise}", "cohort=100", "clip=fixed", "clip.norm=1")
    rows = torch.zeros(100, plan.layout.dimension)
    rows[:, 7] = 5
    estimate = release_of(plan, rows).estimate
    assert plan.mechanism.trust_model.bits == 16
    assert float(estimate[7]) == pytest.approx(1, abs=0.05)
    assert float(estimate[8:].std()) == pytest.approx((100 / 85) ** 0.5 / 100, rel=0.05)


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("secagg=none", "secagg=simulated"),
        ("sampler=poisson", "sampler=min_separation"),
        ("noise=gaussian", "noise=skellam"),
        ("privacy.accountant=pld", "accountant=rdp"),
        ("secagg.collusion=0.95", "no honest client"),
        ("secagg.bits=8", "secagg.bits=8"),
    ],
)
def test_distributed_dp_refuses_what_it_cannot_analyse(override, remedy):
    with pytest.raises(InputError, match=remedy):
        plan_of("privacy=distributed", override)


def test_a_small_cohort_still_allows_for_a_client_who_knows_its_own_share():
    assert plan_of("privacy=distributed", "secagg.collusion=0", population=3).trust_model.honest == 2
    with pytest.raises(InputError, match="no honest client"):
        plan_of("privacy=distributed", population=1)


def test_laplace_noise_is_laplace():
    drawn, _ = LaplaceNoise().draw(200_000, 3.0, 1.0, STREAM)
    assert stats.kstest(drawn, stats.laplace(scale=3).cdf).pvalue > 0.01
