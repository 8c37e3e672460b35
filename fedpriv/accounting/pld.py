"""Accounting with privacy loss distributions, composed by FFT in dp-accounting."""

import functools
import math
from collections.abc import Mapping

import dp_accounting as dp
from dp_accounting.pld import privacy_loss_distribution as distributions

from fedpriv.accounting import events as ev
from fedpriv.accounting import rdp
from fedpriv.core.errors import InputError

_LARGEST_EPSILON = 500.0  # past about 700, e^ε overflows inside the library


def epsilon(counts: Mapping[ev.Event, int], delta: float) -> float:
    precision = 0.0  # unsampled Gaussians compose exactly, into one
    sampled: list[tuple[float, float, int]] = []
    for event, count in counts.items():
        match event:
            case ev.Gaussian(z) | ev.PoissonSampled(1.0, ev.Gaussian(z)):
                precision += count / z**2
            case ev.PoissonSampled(rate, ev.Gaussian(z)):
                sampled.append((z, rate, count))
            case _:
                raise InputError(
                    f"privacy.accountant=pld has no analysis of a {type(event).__name__} event: "
                    "use privacy.accountant=rdp."
                )
    ceiling = rdp.epsilon(counts, delta)
    if not 0 < ceiling < _LARGEST_EPSILON:
        return ceiling
    if not sampled:
        return float(dp.get_epsilon_gaussian(precision**-0.5, delta))
    if precision:
        sampled.append((precision**-0.5, 1.0, 1))
    # The library's own grid, but finer for a very small ε and coarser for a very large one.
    grid = 1e-5 if ceiling < 0.1 else 1e-4 if ceiling < 30 else 1e-3
    parts = [_step(z, rate, grid).self_compose(count) for z, rate, count in sampled]
    found = functools.reduce(lambda a, b: a.compose(b), parts).get_epsilon_for_delta(delta)
    # Both are upper bounds. RDP is the lower one only at a δ beneath the FFT's precision.
    return min(float(found), ceiling) if math.isfinite(found) else ceiling


@functools.lru_cache(maxsize=16)
def _step(noise_multiplier: float, rate: float, grid: float) -> distributions.PrivacyLossDistribution:
    """Rounded pessimistically, with the truncated mass kept, for both adding and removing."""
    return distributions.from_gaussian_mechanism(
        noise_multiplier, sampling_prob=rate, value_discretization_interval=grid, pessimistic_estimate=True
    )
