"""Accounting with privacy loss distributions, composed by FFT in dp-accounting."""

import functools
import math
from collections.abc import Mapping

import dp_accounting as dp
from dp_accounting.pld import privacy_loss_distribution as distributions

from fedpriv.accounting import events as ev
from fedpriv.accounting import pure, rdp
from fedpriv.core.errors import InputError

_LARGEST_EPSILON = 500.0  # past about 700, e^ε overflows inside the library


def epsilon(counts: Mapping[ev.Event, int], delta: float) -> float:
    steps = [(*_parts(event), count) for event, count in counts.items()]
    # Another upper bound, which sets the grid. It is the lower of the two only at a δ beneath the FFT's precision.
    laplace = {event: n for event, n in counts.items() if isinstance(_parts(event)[0], ev.Laplace)}
    gaussian = {event: n for event, n in counts.items() if event not in laplace}
    ceiling = pure.epsilon(laplace, delta) + rdp.epsilon(gaussian, delta)
    if ceiling == 0 or (not laplace and ceiling > _LARGEST_EPSILON):
        return ceiling
    if not laplace and all(
        rate == 1 for _, rate, _ in steps
    ):  # unsampled Gaussians compose exactly, into one
        precision = sum(count / noise.noise_multiplier**2 for noise, _, count in steps)
        return float(dp.get_epsilon_gaussian(precision**-0.5, delta))
    # The library's own grid, but finer for a very small ε and coarser for a very large one.
    grid = 1e-5 if ceiling < 0.1 else 1e-4 if ceiling < 30 else 1e-3
    parts = [_step(noise, rate, grid).self_compose(count) for noise, rate, count in steps]
    found = functools.reduce(lambda a, b: a.compose(b), parts).get_epsilon_for_delta(delta)
    return min(float(found), ceiling) if math.isfinite(found) else ceiling


def _parts(event: ev.Event) -> tuple[ev.Gaussian | ev.Laplace, float]:
    """The noise, and the sampling rate."""
    noise, rate = (event.event, event.rate) if isinstance(event, ev.PoissonSampled) else (event, 1.0)
    if not isinstance(noise, ev.Gaussian | ev.Laplace):
        raise InputError(
            f"privacy.accountant=pld has no analysis of a {type(noise).__name__} event: use privacy.accountant=rdp, "
            "or pure for noise=laplace."
        )
    return noise, rate


@functools.lru_cache(maxsize=64)
def _step(noise: ev.Gaussian | ev.Laplace, rate: float, grid: float) -> distributions.PrivacyLossDistribution:
    """Rounded pessimistically, with the truncated mass kept, for both adding and removing."""
    build = (
        distributions.from_gaussian_mechanism
        if isinstance(noise, ev.Gaussian)
        else distributions.from_laplace_mechanism
    )
    return build(
        noise.noise_multiplier,
        sampling_prob=rate,
        value_discretization_interval=grid,
        pessimistic_estimate=True,
    )
